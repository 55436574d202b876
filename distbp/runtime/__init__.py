"""Running shards on threads or on Ray actors. It knows nothing of what a message means."""
