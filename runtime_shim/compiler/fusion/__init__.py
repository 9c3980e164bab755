"""The passes that fuse launches, in the order in which they run.

Fusing here instead of at export leaves files in stock forms, and speeds up stock-made ones too.
"""

from runtime_shim.compiler.fusion.cache_writes import join_cache_writes
from runtime_shim.compiler.fusion.chains import chain_maps, fuse_into_producers
from runtime_shim.compiler.fusion.launch_list import LaunchList
from runtime_shim.compiler.fusion.siblings import join_siblings

__all__ = ["LaunchList", "fuse"]


def fuse(launches: LaunchList) -> None:
    join_cache_writes(launches)
    # Siblings can have no chain, so until they are joined a product takes only what needs none.
    fuse_into_producers(launches, with_chains=False)
    join_siblings(launches)
    chain_maps(launches)
    fuse_into_producers(launches, with_chains=True)
