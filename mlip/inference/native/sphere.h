// The real spherical harmonics up to degree 3, and the product of two features. See mlip/nn/spherical.py.
//
// A model's weights are shared by all components of a degree, so any orthonormal basis gives its energies.

#pragma once
#include "vectors.h"

namespace mlip {

constexpr int degree(int component) { return (component > 0) + (component > 3) + (component > 8); }

struct Monomial {  // of a harmonic, in the coordinates of a unit vector
  int component;
  float factor;
  int x, y, z;
};
// These give each harmonic a mean square of 1. The last letter counts those of a degree that differ in form.
constexpr float P = 1.73205081f, DA = 3.87298335f, DB = DA / 2, DC = 1.11803399f;
constexpr float FA = 2.09165007f, FB = 10.2469508f, FC = FB / 2, FD = 1.62018517f, FE = 1.32287566f;
// clang-format off
constexpr Monomial MONOMIALS[] = {
    {0, 1, 0, 0, 0}, {1, P, 1, 0, 0}, {2, P, 0, 1, 0}, {3, P, 0, 0, 1},
    {4, DA, 1, 1, 0}, {5, DA, 0, 1, 1}, {6, DA, 1, 0, 1}, {7, DB, 2, 0, 0}, {7, -DB, 0, 2, 0},
    {8, 2 * DC, 0, 0, 2}, {8, -DC, 2, 0, 0}, {8, -DC, 0, 2, 0},
    {9, 3 * FA, 2, 1, 0}, {9, -FA, 0, 3, 0}, {10, FA, 3, 0, 0}, {10, -3 * FA, 1, 2, 0}, {11, FB, 1, 1, 1},
    {12, FC, 2, 0, 1}, {12, -FC, 0, 2, 1}, {13, 4 * FD, 1, 0, 2}, {13, -FD, 3, 0, 0}, {13, -FD, 1, 2, 0},
    {14, 4 * FD, 0, 1, 2}, {14, -FD, 2, 1, 0}, {14, -FD, 0, 3, 0}, {15, 2 * FE, 0, 0, 3}, {15, -3 * FE, 2, 0, 1},
    {15, -3 * FE, 0, 2, 1}};
// clang-format on

// The means of the products of three harmonics over the sphere (Gaunt's coefficients), over MAX_L + 1.
template <int MAX_L> struct Couplings {
  static constexpr int COMPONENTS = (MAX_L + 1) * (MAX_L + 1), TERMS = MAX_L == 1 ? 4 : MAX_L == 2 ? 12 : 28;
  struct {
    int a, b, c;  // a <= b
    float factor;
  } nonzero[256] = {};
  int count = 0;

  constexpr Couplings() {
    constexpr double ODD_FACTORIALS[] = {1, 1, 3, 15, 105, 945};  // (2n - 1)!!
    double means[COMPONENTS][COMPONENTS][COMPONENTS] = {};
    for (const Monomial *a = MONOMIALS, *end = a + TERMS; a < end; a++)
      for (const Monomial *b = MONOMIALS; b < end; b++)
        for (const Monomial *c = MONOMIALS; c < end && a->component <= b->component; c++)
          if (const int x = a->x + b->x + c->x, y = a->y + b->y + c->y, z = a->z + b->z + c->z; (x | y | z) % 2 == 0)
            means[a->component][b->component][c->component] += ODD_FACTORIALS[x / 2] * ODD_FACTORIALS[y / 2] *
                ODD_FACTORIALS[z / 2] / ODD_FACTORIALS[(x + y + z) / 2 + 1] * a->factor * b->factor * c->factor;
    for (int n = 0; n < COMPONENTS * COMPONENTS * COMPONENTS; n++) {
      const int a = n / COMPONENTS / COMPONENTS, b = n / COMPONENTS % COMPONENTS, c = n % COMPONENTS;
      if (means[a][b][c] * means[a][b][c] > 1e-8) nonzero[count++] = {a, b, c, float(means[a][b][c] / (MAX_L + 1))};
    }
  }
};

template <int MAX_L> struct Sphere {
  static constexpr Couplings<MAX_L> COUPLINGS{};
  static constexpr int COMPONENTS = COUPLINGS.COMPONENTS, TERMS = COUPLINGS.TERMS;
  using Features = Vec[COMPONENTS];

  static Vec power(Vec x, int n) { return n <= 0 ? Vec{} + 1 : n == 1 ? x : n == 2 ? x * x : x * x * x; }
  static Vec powers(const Vec (&u)[3], int x, int y, int z) { return power(u[0], x) * power(u[1], y) * power(u[2], z); }

  static void add_harmonics(const Vec (&u)[3], Features &harmonics) {
    UNROLLED_FOR (int n = 0; n < TERMS; n++) {
      const auto [component, factor, x, y, z] = MONOMIALS[n];
      harmonics[component] += factor * powers(u, x, y, z);
    }
  }

  // Turns a derivative by the harmonics into one by the coordinates, as if those were free.
  static void add_gradient(const Vec (&u)[3], const Features &by_harmonics, Vec (&by_u)[3]) {
    UNROLLED_FOR (int n = 1; n < TERMS; n++) {
      const auto [component, factor, x, y, z] = MONOMIALS[n];
      if (x) by_u[0] += x * factor * by_harmonics[component] * powers(u, x - 1, y, z);
      if (y) by_u[1] += y * factor * by_harmonics[component] * powers(u, x, y - 1, z);
      if (z) by_u[2] += z * factor * by_harmonics[component] * powers(u, x, y, z - 1);
    }
  }

  // The couplings are symmetric, so the derivative by one factor is the product of the other and that by the result.
  __attribute__((noinline)) static void add_product(const Features &x, const Features &y, Vec *__restrict result) {
    UNROLLED_FOR (int n = 0; n < COUPLINGS.count; n++) {
      const auto [a, b, c, factor] = COUPLINGS.nonzero[n];
      result[c] += factor * (a == b ? x[a] * y[a] : x[a] * y[b] + x[b] * y[a]);
    }
  }
};

}  // namespace mlip
