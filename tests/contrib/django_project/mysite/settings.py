import os

SECRET_KEY = "for tests"
INSTALLED_APPS = ["shop"]
DATABASES = {
    alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{alias}.sqlite3"}
    for alias in ("default", "other")
}
TASKS = {
    "default": {
        "BACKEND": "rqlimit.contrib.django.Backend",
        "QUEUES": ["default", "mail", "unserved"],
        "OPTIONS": {"URL": os.environ["SHOP_REDIS"], "NAMESPACE": os.environ["SHOP_NAMESPACE"]},
    }
}
