"""A run's one certificate. All its processes present it, and trust no other."""

import datetime
from typing import Any


def new_keys() -> dict[str, Any]:
    """Dask's own temporary certificate is valid from now, so a node whose clock is behind would refuse it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=nodewise")
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),  # the key ends with the run
    ).sign(key, hashes.SHA256())
    return {
        "key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        "cert": certificate.public_bytes(Encoding.PEM).decode(),
    }


def security(keys: dict[str, Any]) -> Any:
    """Mutual TLS, in Dask's terms."""
    from distributed.security import Security

    roles = "client", "scheduler", "worker"
    parts = {f"tls_{role}_{part}": keys[part] for role in roles for part in ("key", "cert")}
    return Security(require_encryption=True, tls_ca_file=keys["cert"], **parts)
