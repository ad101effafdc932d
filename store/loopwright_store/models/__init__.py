"""The tables. A change here needs a revision in `loopwright_migrations`.

Times are seconds since the epoch by the database's clock, which every dialect can add and compare.
"""

from loopwright_store.models import access, jobs, kernels
from loopwright_store.models.base import Base

__all__ = ["Base", "access", "jobs", "kernels"]
