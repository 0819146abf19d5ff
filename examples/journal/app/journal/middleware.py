from django.contrib.auth.middleware import RemoteUserMiddleware


class ProxyUserMiddleware(RemoteUserMiddleware):
    """Signs in the user whom the reverse proxy has authenticated."""

    header = "HTTP_X_REMOTE_USER"
