"""`Cluster`: the identity of the Temporal namespace that has a run's workflow.

It is stored with each run and batch, so that a process connected to another namespace does not treat their workflows
as lost.
"""

from dataclasses import dataclass

from perdure_flow.errors import Conflict


@dataclass(frozen=True)
class Cluster:
    namespace_id: str
    """Unique to one namespace of one Temporal database, regardless of the address used to reach it."""
    description: str

    def __str__(self) -> str:
        """Return the value for the store's `cluster` column."""
        return f"{self.namespace_id} {self.description}"

    def is_same(self, stored_cluster: str | None) -> bool:
        """Return whether a `cluster` column identifies this cluster.

        Runs stored in format version 1 have no cluster, and are assumed to be on this one.
        """
        return stored_cluster is None or stored_cluster.partition(" ")[0] == self.namespace_id

    def check_access(self, execution_id: str, stored_cluster: str | None) -> None:
        """Raise Conflict if a run or batch was started on another cluster.

        This cluster with a replaced database has a new namespace id but the same description, and is accepted.
        """
        if stored_cluster is None or self.is_same(stored_cluster):
            return
        stored_description = stored_cluster.partition(" ")[2]
        if stored_description != self.description:
            raise Conflict(
                f"{execution_id} was started on {stored_description}, but this process uses {self.description};"
                " check TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE and the Temporal profile"
            )
