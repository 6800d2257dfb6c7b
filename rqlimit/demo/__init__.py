"""`rqlimit demo`: real workers against an API that enforces a quota, all on this machine."""
