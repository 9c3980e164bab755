from runtime_shim.native import FOLDER

print(FOLDER)
