"""A rank's process. The front or `torchrun` starts it, and never a user."""

import sys

from steelyard.auditor.ranks import AuditedMember
from steelyard.engine.ranks.member import serve_front

if __name__ == "__main__":
    serve_front(AuditedMember, int(sys.argv[1]) if sys.argv[1:] else None)
