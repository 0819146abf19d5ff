from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import path

from . import views

urlpatterns = [
    path("", views.home, name="home"),
    path("patients/<int:key>/", views.patient, name="patient"),
    path("notes/<int:key>/", views.note, name="note"),
    path("search/", views.search, name="search"),
    path("drugs/", views.drugs, name="drugs"),
    path("media/<path:path>", views.media),
    path("admin/", admin.site.urls),
    # The admin's styles, without `collectstatic`.
    path("static/<path:path>", serve, {"insecure": True}),
]
