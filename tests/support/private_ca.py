import subprocess

from tests.support.services import require_program


class PrivateCa:
    """A CA, and a certificate that it has signed for 127.0.0.1 alone."""

    def __init__(self, folder):
        folder.mkdir()
        self.ca, self.certificate, self.key = (folder / name for name in ("ca.crt", "server.crt", "server.key"))
        new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        for flags in (
            f"-subj /CN={folder.name} -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
            "-subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key"
            " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        ):
            command = [require_program("openssl", package="openssl"), *new.split(), *flags.split()]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
