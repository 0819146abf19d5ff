"""Certificates for tests, from an authority that each installation has to itself."""

import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from providers import new_key

PEM = serialization.Encoding.PEM


def certify(key, names, authority=None, days=30, subject="CN=server"):
    """Without an authority, it is one."""
    now, name = datetime.datetime.now(datetime.UTC), x509.Name.from_rfc4514_string
    places = [
        x509.IPAddress(ipaddress.ip_address(it)) if it[0].isdigit() else x509.DNSName(it) for it in names
    ]
    builder = x509.CertificateBuilder(
        name("CN=authority"),
        name(subject if authority else "CN=authority"),
        key.public_key(),
        x509.random_serial_number(),
        now - datetime.timedelta(days=10),
        now + datetime.timedelta(days=days),
    ).add_extension(x509.BasicConstraints(not authority, None), True)
    if places:
        builder = builder.add_extension(x509.SubjectAlternativeName(places), False)
    return builder.sign(authority or key, hashes.SHA256())


def key_text(key, form=serialization.PrivateFormat.PKCS8):
    return key.private_bytes(PEM, form, serialization.NoEncryption())


class Authority:
    def __init__(self, folder):
        self.folder, self.key, self.file = folder, new_key(), folder / "authority.pem"
        self.file.write_bytes(certify(self.key, []).public_bytes(PEM))

    def issue(self, names=("localhost", "app.localhost", "127.0.0.1"), key=None, stem="site", **options):
        """Writes the two files, and returns them as the settings of [tls]."""
        self.last_key = key or new_key()
        self.last = certify(self.last_key, names, self.key, **options)
        files = {"certificate": self.folder / f"{stem}.pem", "key": self.folder / f"{stem}.key"}
        files["certificate"].write_bytes(self.last.public_bytes(PEM))
        files["key"].write_bytes(key_text(self.last_key))
        return files


def shown(ppce, app=None):
    """The certificate that a client gets and accepts, if it does."""
    try:
        with ppce.dial(app) as stream:
            return x509.load_der_x509_certificate(stream.getpeercert(True))
    except (ssl.SSLError, ConnectionError):
        return None


def names_in(certificate):
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return sorted(names.get_values_for_type(x509.DNSName))
