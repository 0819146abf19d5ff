from django.contrib import admin

from .models import Attachment, Drug, Note, Patient

admin.site.register(Drug)
admin.site.register(Patient, list_display=["name", "born"], raw_id_fields=["user"])
admin.site.register(
    Note, list_display=["text", "patient"], search_fields=["text"], raw_id_fields=["patient", "author"]
)
admin.site.register(Attachment, raw_id_fields=["note"])
