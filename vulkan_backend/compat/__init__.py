"""Every use of what is private in torch and ExecuTorch. Look here first when upgrading either."""

from vulkan_backend.compat.versions import warn_if_untested

# Before any private name is imported, so that it also explains a failure to.
warn_if_untested()
