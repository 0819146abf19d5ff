"""A Django app whose one page, a patient's journal, takes ten queries. The `PG*` variables name its database."""

# Django has no type annotations.
# mypy: disable-error-code="import-untyped, misc"

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import models
from django.http import HttpRequest, HttpResponse
from django.template import Context, Engine
from django.urls import path

DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"], "CONN_MAX_AGE": None}
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": DATABASE},
    MIDDLEWARE=["django.middleware.security.SecurityMiddleware", "django.middleware.common.CommonMiddleware"],
)
application = get_wsgi_application()
PAGE = Engine().from_string("""<!doctype html>
<title>{{ patient.username }}</title>
<p>Signed in as {{ user.username }}
<h1>{{ total }} notes{% if has_attachments %}, with attachments{% endif %}</h1>
<p>Last seen by {{ newest.author.username }}, who gave {{ newest.drug.name }}
<ol>{% for note in notes %}<li>{{ note.body }} ({{ note.author.username }}, {{ note.drug.name }}){% endfor %}</ol>
<p>{% for attachment in attachments %}{{ attachment.name }} {% endfor %}
<select>{% for drug in drugs %}<option>{{ drug.name }}{% endfor %}</select>
""")


class User(models.Model):
    username = models.TextField()

    class Meta:
        app_label, db_table = "journal", "auth_user"


class Drug(models.Model):
    name = models.TextField()

    class Meta:
        app_label, db_table = "journal", "drug"


class Note(models.Model):
    patient = models.ForeignKey(User, models.PROTECT, related_name="+")
    author = models.ForeignKey(User, models.PROTECT, related_name="+")
    drug = models.ForeignKey(Drug, models.PROTECT)
    body = models.TextField()

    class Meta:
        app_label, db_table = "journal", "note"


class Attachment(models.Model):
    note = models.ForeignKey(Note, models.CASCADE)
    name = models.TextField()

    class Meta:
        app_label, db_table = "journal", "attachment"


def journal(request: HttpRequest, name: str) -> HttpResponse:
    patient = User.objects.get(username=name)
    notes = Note.objects.filter(patient=patient).order_by("-id")
    listed = list(notes.select_related("author", "drug")[:20])
    values = {
        "user": User.objects.get(username=request.headers["X-Ppce-User"]),
        "patient": patient,
        "total": notes.count(),
        # The template fetches its author and its drug, with a query each.
        "newest": notes.first(),
        "notes": listed,
        "has_attachments": Attachment.objects.filter(note__patient=patient).exists(),
        "attachments": Attachment.objects.filter(note__in=listed).order_by("id"),
        "drugs": Drug.objects.order_by("id"),
    }
    return HttpResponse(PAGE.render(Context(values)))


urlpatterns = [path("patients/<name>", journal)]
