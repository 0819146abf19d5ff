"""A Django app that knows nothing of ppce. It calls an API and sends mail."""

import os
import sys

import requests
from django.conf import settings
from django.core.mail import send_mail
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

VERSION = 1

settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="for tests only", EMAIL_HOST="mail.clinic.test"
)


def results(_):
    text = requests.get("https://api.labs.test/v2/results", timeout=30).text
    send_mail("Your results", text, "labs@clinic.test", ["alice@clinic.test"])
    return HttpResponse(text)


urlpatterns = [
    path("results", results),
    path("version", lambda _: HttpResponse(f"{VERSION} {os.environ['DATABASE_PASSWORD']}")),
]
application = get_wsgi_application()

if sys.argv[1:] == ["remind"]:
    send_mail("Reminder", "Your appointment is tomorrow.", "labs@clinic.test", ["alice@clinic.test"])
