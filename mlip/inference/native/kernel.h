// The whole interface of the native kernel. tables.py fills the model's arrays, and tabulated.py makes the call.

#pragma once
#include <stdint.h>

#ifdef __cplusplus
extern "C"
#endif
// Adds the energy, force and perhaps virial of the atoms from `first` to before `last` to `results`, which is
// [targets, 4 or 13 columns], and their virial to `total_virial` [9]. `descriptors` is [atoms, WIDTH], or null.
// The arrays from `positions` to `neighbors` are those of `NeighborRows`, with `kinds` indexing the model's elements.
void mlip_compute(const float *weights, const float *of_elements, const float *cubics, int64_t kinds_count,
                  const double (*positions)[3], const int *kinds, const int *targets, int64_t all,
                  const int *neighbors, int64_t slots, int64_t first, int64_t last, double *results,
                  int64_t columns, double *total_virial, float *descriptors);
