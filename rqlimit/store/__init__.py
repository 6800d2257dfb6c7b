"""The only code that knows Redis: keys, scripts, operations and transports."""
