"""Example tasks, which `rqlimit worker` runs as they are."""
