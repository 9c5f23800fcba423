"""A site with django-contrib-comments. The test makes a second release of that package from `release_2`."""

import os
import urllib.parse

url = urllib.parse.urlparse(os.environ["DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.path[1:],
        "USER": url.username,
        "HOST": url.hostname,
        "PORT": url.port,
    }
}
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sites", "django_comments"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
SECRET_KEY = "for tests"
SITE_ID = 1
