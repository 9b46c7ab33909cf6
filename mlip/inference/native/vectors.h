// Arithmetic on as many floats as a register holds. GCC and Clang turn it into AVX-512, AVX2, SSE or NEON.

#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#define UNROLLED_FOR _Pragma("GCC unroll 256") for

namespace mlip {

#if defined(MLIP_LANES)
constexpr int LANES = MLIP_LANES;  // so that one processor can test the layouts of all
#elif defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
using Vecs = std::vector<Vec>;

constexpr int vectors_for(int count) { return (count + LANES - 1) / LANES; }
inline float *floats(Vec *vectors) { return reinterpret_cast<float *>(vectors); }
inline const float *floats(const Vec *vectors) { return reinterpret_cast<const float *>(vectors); }

template <class Item> void grow(std::vector<Item> &items, size_t size) {
  if (items.size() < size) items.resize(size);
}

inline float sum(Vec values) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  std::memcpy(parts, &values, sizeof values);
  for (int n = 1; n < LANES / 4; n++) parts[0] += parts[n];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

template <size_t... N> void interleave(Vec a, Vec b, Vec *both, std::index_sequence<N...>) {
  both[0] = Vec{(N % 2 ? b : a)[N / 2]...}, both[1] = Vec{(N % 2 ? b : a)[(LANES + N) / 2]...};
}

// Turns [ROWS, LANES] into [LANES, ROWS], for a power of two. Each round is a perfect shuffle.
template <int ROWS> void transpose(Vec (&rows)[ROWS], Vec *transposed) {
  UNROLLED_FOR (int round = 1; round < ROWS; round *= 2) {
    UNROLLED_FOR (int row = 0; row < ROWS / 2; row++)
      interleave(rows[row], rows[ROWS / 2 + row], transposed + 2 * row, std::make_index_sequence<LANES>());
    UNROLLED_FOR (int row = 0; row < ROWS; row++) rows[row] = transposed[row];
  }
}

inline Vec sigmoid(Vec x) {
  typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
  constexpr float ROUNDER = 12582912;  // 1.5 * 2^23: adding it leaves a whole number in the lowest bits
  for (int n = 0; n < LANES; n++) x[n] = std::clamp(x[n], -40.f, 40.f);
  const Vec halvings = ROUNDER - x * 1.44269504f, rest = (ROUNDER - halvings) * 0.693147181f - x;
  Vec series = Vec{} + 1;
  UNROLLED_FOR (int n = 7; n > 0; n--) series = 1 + series * rest * (1.f / n);
  return 1 / (1 + series * Vec((Bits(halvings) + 127) << 23));
}

template <class Item> struct Rows {  // of a matrix
  Item *first;
  ptrdiff_t stride;
  Rows from(int row, int column) const { return {first + row * stride + column, stride}; }
};

template <int ROWS, int COLUMNS>
void multiply_part(Rows<const float> a, Rows<const Vec> b, Rows<Vec> c, int rows, int depth, bool adds) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply_part<ROWS - 1, COLUMNS>(a, b, c, rows, depth, adds);
  Vec sums[ROWS * COLUMNS];
  UNROLLED_FOR (int n = 0; n < ROWS * COLUMNS; n++) sums[n] = adds ? *c.from(n / COLUMNS, n % COLUMNS).first : Vec{};
  for (const float *end = a.first + depth; a.first < end; a.first++, b.first += b.stride)
    UNROLLED_FOR (int n = 0; n < ROWS * COLUMNS; n++) sums[n] += a.first[n / COLUMNS * a.stride] * b.first[n % COLUMNS];
  UNROLLED_FOR (int n = 0; n < ROWS * COLUMNS; n++) *c.from(n / COLUMNS, n % COLUMNS).first = sums[n];
}

// Stores in `c`, or adds to it, the product of `a` [rows, depth] in floats and `b` [depth, columns] in vectors.
// Twelve sums and three columns fill the registers of AVX2.
template <int COLUMNS = 3>
void multiply(Rows<const float> a, Rows<const Vec> b, Rows<Vec> c, int rows, int depth, int columns, bool adds) {
  constexpr int MOST = 12 / COLUMNS;
  for (; columns >= COLUMNS; columns -= COLUMNS, b.first += COLUMNS, c.first += COLUMNS)
    for (int row = 0, parts = (rows + MOST - 1) / MOST; parts; parts--) {  // in parts of about equal height
      const int height = rows - row == parts * MOST ? MOST : (rows - row) / parts;
      multiply_part<MOST, COLUMNS>(a.from(row, 0), b, c.from(row, 0), height, depth, adds);
      row += height;
    }
  if constexpr (COLUMNS > 1)
    if (columns) multiply<COLUMNS - 1>(a, b, c, rows, depth, columns, adds);
}

}  // namespace mlip
