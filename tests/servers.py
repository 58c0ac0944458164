"""Starting PostgreSQL in a sandbox."""

import glob
import os

POSTGRES = max(glob.glob("/usr/lib/postgresql/*/bin"), default="/absent")
AS_NOT_ROOT = "setpriv --reuid=nobody --regid=nogroup --clear-groups" if os.geteuid() == 0 else ""
"""PostgreSQL refuses to run as root."""
START_POSTGRES = f"""
chmod 777 /tmp; {AS_NOT_ROOT} sh -ec 'cd /tmp; {POSTGRES}/initdb -N -U me -D data
{POSTGRES}/pg_ctl -D data -l log -o "-k /tmp" start'
"""
PSQL = f"{POSTGRES}/psql -XAtq -h /tmp -U me postgres"
