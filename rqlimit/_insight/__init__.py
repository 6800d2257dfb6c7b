"""The one read model, which the command line, the dashboard, the metrics and Python all show."""
