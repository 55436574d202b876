"""Shards of a discrete model: how it is divided, and what each shard holds."""
