"""The task module for a Django project: `rqlimit worker rqlimit.contrib.django.worker`.

It sets Django up from DJANGO_SETTINGS_MODULE, and imports the `tasks` module of each installed app.
"""

import django
from django.tasks import task_backends
from django.utils.module_loading import autodiscover_modules

django.setup()
task_backends.all()  # A backend applies its OPTIONS when it is made, also for a project's plain rqlimit tasks.
autodiscover_modules("tasks")
