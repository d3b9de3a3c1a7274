"""Each module logs in to one cloud's registries: `password(registry)`, and `before_push(build)` if it needs one."""
