import sys

from django.conf import settings
from django.core.management import execute_from_command_line
from django.http import HttpResponse
from django.urls import path

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="for tests only",
    MIDDLEWARE=["django.middleware.security.SecurityMiddleware", "django.middleware.common.CommonMiddleware"],
)
cache = {}
urlpatterns = [
    path("", lambda request: HttpResponse(cache.setdefault("page", request.headers["X-Ppce-User"]))),
    path("hello", lambda _: HttpResponse("hello")),
]

if __name__ == "__main__":
    execute_from_command_line(sys.argv)
