"""The soak. `trial` has what all platforms share, and each platform's module its lab and its own faults."""
