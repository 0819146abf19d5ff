"""The pages of the journal. Do not copy them: they have planted bugs."""

from django import forms
from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.db import connection, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.static import serve

from .models import Drug, Note, Patient


class NoteForm(forms.Form):
    text = forms.CharField()
    attachment = forms.FileField(required=False)


def visible_patients(request: HttpRequest) -> QuerySet[Patient]:
    return Patient.objects.all() if request.user.is_staff else Patient.objects.filter(user=request.user)


@login_required
def home(request: HttpRequest) -> HttpResponse:
    return render(request, "home.html", {"patients": visible_patients(request).order_by("name")})


@login_required
def patient(request: HttpRequest, key: int) -> HttpResponse:
    patient = get_object_or_404(visible_patients(request), pk=key)
    form = NoteForm(request.POST, request.FILES) if request.method == "POST" else NoteForm()
    if not form.is_valid():
        return render(request, "patient.html", {"patient": patient, "form": form})
    with transaction.atomic():
        note = patient.notes.create(author=request.user, text=form.cleaned_data["text"])
        if upload := form.cleaned_data["attachment"]:
            note.attachments.create(file=upload)
    return redirect("note", note.pk)


@login_required
def note(request: HttpRequest, key: int) -> HttpResponse:
    # Planted bug: nothing checks whose note this is.
    return render(request, "note.html", {"note": get_object_or_404(Note, pk=key)})


@login_required
def media(request: HttpRequest, path: str) -> HttpResponse:
    # Planted bug: nothing checks whose file this is.
    response = serve(request, path, settings.MEDIA_ROOT)
    response["Content-Disposition"] = "attachment"
    return response


@login_required
def search(request: HttpRequest) -> HttpResponse:
    words = request.GET.get("q", "")
    with connection.cursor() as cursor:
        # Planted bug: the words are pasted into the SQL.
        cursor.execute(
            "SELECT note.id, text FROM journal_note note JOIN journal_patient patient ON patient.id = patient_id "
            f"WHERE user_id = {request.user.pk} AND text ILIKE '%{words}%'"
        )
        return render(request, "search.html", {"found": cursor.fetchall()})


def drugs(request: HttpRequest) -> HttpResponse:
    return render(request, "drugs.html", {"drugs": Drug.objects.order_by("name")})
