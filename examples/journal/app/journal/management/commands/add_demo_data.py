from django.contrib.auth.models import Group, Permission, User
from django.core.management.base import BaseCommand

from journal.models import Drug, Patient

PATIENTS = [
    ("alice", "Alice Example", "1991-04-02", "Asthma, worse in cold weather", "Salbutamol"),
    ("bob", "Bob Sample", "1968-11-23", "Gout in the left foot", "Allopurinol"),
]


class Command(BaseCommand):
    help = "Adds a medic and two patients. The data is synthetic: none of these people exist."

    def handle(self, *args: object, **options: object) -> None:
        medics = Group.objects.create(name="Medics")
        medics.permissions.set(Permission.objects.filter(content_type__app_label="journal"))
        medic = User.objects.create_user("mia", is_staff=True)
        medic.groups.add(medics)
        for username, name, born, text, drug in PATIENTS:
            patient = Patient.objects.create(user=User.objects.create_user(username), name=name, born=born)
            patient.notes.create(author=medic, text=text, drug=Drug.objects.create(name=drug))
