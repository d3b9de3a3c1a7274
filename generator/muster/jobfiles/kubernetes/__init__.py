"""Jobs that are written as Kubernetes manifests."""
