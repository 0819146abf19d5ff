from django.conf import settings
from django.db import models


class Patient(models.Model):
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE)
    name = models.CharField(max_length=100)
    born = models.DateField()

    def __str__(self) -> str:
        return str(self.name)


class Drug(models.Model):
    name = models.CharField(max_length=100, unique=True)

    def __str__(self) -> str:
        return str(self.name)


class Note(models.Model):
    patient = models.ForeignKey(Patient, models.CASCADE, related_name="notes")
    author = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    text = models.TextField()
    drug = models.ForeignKey(Drug, models.PROTECT, null=True, blank=True)

    def __str__(self) -> str:
        return str(self.text)


def upload_path(attachment: "Attachment", filename: str) -> str:
    return f"attachments/{attachment.note.patient.user.username}/{filename}"


class Attachment(models.Model):
    note = models.ForeignKey(Note, models.CASCADE, related_name="attachments")
    file = models.FileField(upload_to=upload_path)

    def __str__(self) -> str:
        return str(self.file.name)
