import subprocess
import sys
from textwrap import dedent


def run_python(code):
    """What the code prints in a fresh interpreter."""
    done = subprocess.run([sys.executable, "-c", dedent(code)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
