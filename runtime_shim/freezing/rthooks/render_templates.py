"""Runs before a frozen app's own code, so that the app can serve as the chat templates' process.

Only a system that cannot fork uses this; see generation/template_processes.py.
"""

import sys

vars(sys)["vkpte_template_flag"] = "--vkpte-render-templates"

if sys.argv[1:2] == [vars(sys)["vkpte_template_flag"]]:
    from runtime_shim.generation.template_worker import main

    main(float(sys.argv[2]), int(sys.argv[3]))
    sys.exit()
