"""Our files beside those of other runtimes."""

import os

# Set before any of these packages is imported, so that none reports its use.
os.environ.update(ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true")
