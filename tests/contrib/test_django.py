import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.workers import WorkerProcess

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.version_info < (3, 12), reason="django.tasks is in Django 6, which needs Python 3.12")
def test_the_backend_keeps_the_contract_in_a_real_project(project, redis_url, namespace):
    shutil.copytree(HERE / "django_project", project.folder, dirs_exist_ok=True)
    page = (HERE.parents[1] / "docs" / "integrations.md").read_text()
    documented = re.findall(r"# shop/tasks.py\n(.*?)```", page, re.DOTALL)[0]
    (project.folder / "shop" / "documented.py").write_text(documented)
    environment = {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "mysite.settings",
        "SHOP_REDIS": redis_url,
        "SHOP_NAMESPACE": namespace,
        "RQLIMIT_URL": "unix:///nonexistent/the-settings-win",
        "RQLIMIT_NAMESPACE": "the-settings-win",
    }

    def manage(*arguments):
        command = [sys.executable, "-m", "django", *arguments]
        run = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stderr

    manage("migrate", "--run-syncdb")
    modules = ["rqlimit.contrib.django.worker", "shop.documented"]
    project.workers.append(
        WorkerProcess([*modules, "-q", "default", "-q", "mail"], project.folder, environment)
    )
    project.workers[0].ready()
    assert "Ran 12 tests" in manage("test", "shop")
    assert project.workers[0].logs("job hook failed") == []
