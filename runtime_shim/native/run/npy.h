// NumPy's .npy files. Each function returns NULL, or what is wrong.
#pragma once

#include "vkpte.h"

// The caller frees the tensor's data, even after a failure.
const char *read_npy(const char *path, vkpte_tensor *tensor);
// The file is replaced in one step.
const char *write_npy(const char *path, const vkpte_tensor *tensor);
