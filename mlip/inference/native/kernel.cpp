// The energy of a Tesseral model of one layer and its derivatives, atom by atom, from the arrays of tables.py.
// It follows `Block.updated` and the terms `Network` and `Cohesion`, and the tests hold it to autograd's results.
//
// The compiler is given WIDTH (the channels, padded to a power of two), MAX_L, POINTS (of the grid), INTERVALS and REGISTER.

#include "kernel.h"

#include <algorithm>
#include <cmath>
#include <vector>

constexpr int DEGREES = MAX_L + 1, COMPONENTS = DEGREES * DEGREES, INVARIANTS = MAX_L + 3;
// An edge's further functions. The repulsion is times the edge's length.
enum { DENSITY, PAIR_ENERGY, CLOSENESS, REPULSION, BONDS, STRENGTH };

// This holds floats in parts that each fit a register. GCC keeps a wider vector in memory, which is far slower.
template <int COUNT> struct Vector {
  static constexpr int LANES = std::min(COUNT, REGISTER), PARTS = COUNT / LANES;
  typedef float Part __attribute__((vector_size(4 * LANES), aligned(4)));
  Part parts[PARTS];
  Vector() = default;
  Vector(float each) { for (Part &part : parts) part = each - Part{}; }
  float &operator[](int n) { return ((float *) parts)[n]; }
  float operator[](int n) const { return ((const float *) parts)[n]; }
  Vector &operator+=(const Vector &y) { return *this = *this + y; }
  friend Vector operator+(const Vector &x, const Vector &y) { Vector z; for (int n = 0; n < PARTS; n++) z.parts[n] = x.parts[n] + y.parts[n]; return z; }
  friend Vector operator-(const Vector &x, const Vector &y) { Vector z; for (int n = 0; n < PARTS; n++) z.parts[n] = x.parts[n] - y.parts[n]; return z; }
  friend Vector operator*(const Vector &x, const Vector &y) { Vector z; for (int n = 0; n < PARTS; n++) z.parts[n] = x.parts[n] * y.parts[n]; return z; }
};
typedef Vector<WIDTH> Channels;
typedef Vector<8> Further;
typedef Vector<16> Axes;
typedef Channels Features[COMPONENTS];
typedef Channels Matrix[WIDTH];    // by input

struct Weights {    // all that begin with `back_` are transposed
  float cutoff, message_scale, density_scale, mean_of_invariants, energy_limit, energy_scale, steepness;
  float cohesion_steepness, onset, sharpness;    // zero in a model without that term
  Axes axes[3];
  float from_powers[COMPONENTS][COMPONENTS], to_grid[POINTS][COMPONENTS], from_grid[POINTS][COMPONENTS];
  Matrix mix[DEGREES], left[DEGREES], right[DEGREES], hidden[INVARIANTS];
  Matrix back_mix[DEGREES], back_left[DEGREES], back_right[DEGREES], back_hidden[INVARIANTS];
  Channels bias, readout, readout_of_hidden;
  Matrix update;    // this and its bias are needed only for the descriptors
  Channels update_bias;
};
struct Element { Channels scalars; float offset, binding, bond_scale, bond_exponent, reach; };
struct Cubic { Channels messages[4]; Further further[4]; };    // by power
struct Edge { Channels message, slope; Further further, further_slope; Axes lower_powers, powers; float direction[3], length; int target; };

template <int COUNT> static inline float sum(const Vector<COUNT> &values)
{
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int n = 0; n < COUNT; n++) total += values[n];
  return total;
}

static inline Channels times(const Matrix &matrix, const Channels &x)
{
  Channels y = {};
  for (int n = 0; n < WIDTH; n++) y += matrix[n] * x[n];
  return y;
}

static inline Channels combined(const float (&shares)[COMPONENTS], const Features &x)
{
  Channels y = {};
  for (int c = 0; c < COMPONENTS; c++) y += shares[c] * x[c];
  return y;
}

static constexpr int degree(int component) { return (component > 0) + (component > 3) + (component > 8); }

// Returns an atom's energy from what the network `learned`, and sets its derivatives by that and by the sums that bind.
static inline float bound_energy(const Weights &w, const Element &element, const Further &further, float learned,
                                 float &by_learned, Further &by_further)
{
  if (!w.onset) {
    by_learned = element.binding ? std::tanh(w.steepness * further[CLOSENESS]) : 1;
    by_further[CLOSENESS] = (element.binding + learned) * w.steepness * (1 - by_learned * by_learned);
    return by_learned * (element.binding + learned);
  }
  const float count = further[BONDS], per_bond = element.bond_scale * std::pow(count + w.onset, element.bond_exponent);
  const float filled = count * per_bond, cube = filled * filled * filled, levelling = 1 / (1 + cube * filled);
  const float factor = per_bond * std::sqrt(std::sqrt(levelling)), strength = further[STRENGTH] * factor;
  const float short_of_knee = w.sharpness * (1 - strength), tail = std::exp(-std::abs(short_of_knee));
  const float level = 1 - (std::max(short_of_knee, 0.f) + std::log1p(tail)) / w.sharpness, bound = level * (1 + level) / 2;
  by_learned = std::tanh(w.cohesion_steepness * bound + element.reach * further[CLOSENESS]);
  const float by_opening = learned * (1 - by_learned * by_learned), slope = (short_of_knee > 0 ? 1 : tail) / (1 + tail);
  const float by_strength = (element.binding + by_opening * w.cohesion_steepness) * (level + 0.5f) * slope;
  by_further[CLOSENESS] = by_opening * element.reach;
  by_further[STRENGTH] = by_strength * factor;
  by_further[BONDS] = by_strength * strength * levelling * (element.bond_exponent / (count + w.onset) - cube * per_bond);
  return bound * element.binding + by_learned * learned;
}

// Returns an atom's energy from the sums over its edges. `by_X` is the energy's derivative by X. `descriptors` may be null.
static float energy_of(const Weights &w, const Element &element, const Features &sums, const Further &further,
                       Features &by_sums, Further &by_further, Channels *descriptors)
{
  const float damping = 1 / std::sqrt(1 + w.density_scale * further[DENSITY]), scale = w.message_scale * damping;
  Features mixed, features, left, right;
  Channels invariants[INVARIANTS] = {}, on_grid[3][POINTS];
  for (int c = 0; c < COMPONENTS; c++) mixed[c] = times(w.mix[degree(c)], combined(w.from_powers[c], sums));
  for (int c = 0; c < COMPONENTS; c++) features[c] = scale * mixed[c];
  invariants[0] = features[0] += element.scalars;
  for (int c = 0; c < COMPONENTS; c++) {
    left[c] = times(w.left[degree(c)], features[c]);
    right[c] = times(w.right[degree(c)], features[c]);
    invariants[1 + degree(c)] += left[c] * right[c] * (1 / std::sqrt(2.f * degree(c) + 1));
  }
  for (int p = 0; p < POINTS; p++) {
    on_grid[0][p] = combined(w.to_grid[p], left);
    on_grid[1][p] = combined(w.to_grid[p], right);
    on_grid[2][p] = combined(w.from_grid[p], features);
    invariants[INVARIANTS - 1] += on_grid[0][p] * on_grid[1][p] * on_grid[2][p];
  }
  Channels squares = {}, unbounded = {}, sigmoid;
  for (int n = 0; n < INVARIANTS; n++) {
    squares += invariants[n] * invariants[n];
    unbounded += times(w.hidden[n], invariants[n]);
  }
  const float bound = 1 / std::sqrt(1 + w.mean_of_invariants * sum(squares));
  const Channels hidden = bound * unbounded + w.bias;
  for (int n = 0; n < WIDTH; n++) sigmoid[n] = 1 / (1 + std::exp(-hidden[n]));
  const float learned = sum(w.readout * features[0] + w.readout_of_hidden * hidden * sigmoid);
  if (descriptors) *descriptors = features[0] + times(w.update, hidden * sigmoid) + w.update_bias;
  const float share = std::tanh((learned + further[PAIR_ENERGY] + element.offset) * w.energy_scale / w.energy_limit);
  float bonded;
  const float energy = bound_energy(w, element, further, w.energy_limit * share, bonded, by_further);

  // The same steps, backward.
  const float by_learned = bonded * w.energy_scale * (1 - share * share);
  const Channels by_hidden = by_learned * w.readout_of_hidden * sigmoid * (1 + hidden * (1 - sigmoid));
  const float by_squares = -sum(by_hidden * unbounded) * bound * bound * bound * w.mean_of_invariants;
  Channels by_invariants[INVARIANTS], by_scale = {};
  for (int n = 0; n < INVARIANTS; n++) by_invariants[n] = bound * times(w.back_hidden[n], by_hidden) + by_squares * invariants[n];
  for (int p = 0; p < POINTS; p++) {    // each of the three factors becomes the derivative by it
    const Channels a = on_grid[0][p], b = on_grid[1][p], c = on_grid[2][p], by_product = by_invariants[INVARIANTS - 1];
    on_grid[0][p] = by_product * b * c, on_grid[1][p] = by_product * a * c, on_grid[2][p] = by_product * a * b;
  }
  Features by_moments;
  for (int c = 0; c < COMPONENTS; c++) {
    const Channels by_dot = by_invariants[1 + degree(c)] * (1 / std::sqrt(2.f * degree(c) + 1));
    Channels by_left = by_dot * right[c], by_right = by_dot * left[c], by_features = {};
    for (int p = 0; p < POINTS; p++) {
      by_left += w.to_grid[p][c] * on_grid[0][p];
      by_right += w.to_grid[p][c] * on_grid[1][p];
      by_features += w.from_grid[p][c] * on_grid[2][p];
    }
    by_features += times(w.back_left[degree(c)], by_left) + times(w.back_right[degree(c)], by_right);
    if (c == 0) by_features += by_invariants[0] + by_learned * w.readout;
    by_scale += by_features * mixed[c];
    by_moments[c] = scale * times(w.back_mix[degree(c)], by_features);
  }
  for (int a = 0; a < COMPONENTS; a++) {
    Channels by_sum = {};
    for (int c = 0; c < COMPONENTS; c++) by_sum += w.from_powers[c][a] * by_moments[c];
    by_sums[a] = by_sum;
  }
  by_further[DENSITY] = -sum(by_scale) * scale * damping * damping * w.density_scale / 2;
  by_further[PAIR_ENERGY] = by_learned;
  return energy;
}

// Fills in an edge from its length and direction, and the table of its two elements.
static inline void look_up(const Weights &w, const Cubic *table, Edge &edge)
{
  const float per_length = INTERVALS / w.cutoff, place = edge.length * per_length;
  const int interval = std::min(int(place), INTERVALS - 1);
  const float x = place - interval;
  const Channels *m = table[interval].messages;
  const Further *f = table[interval].further;
  edge.message = m[0] + x * (m[1] + x * (m[2] + x * m[3]));
  edge.further = f[0] + x * (f[1] + x * (f[2] + x * f[3]));
  edge.slope = per_length * (m[1] + x * (2 * m[2] + 3 * x * m[3]));
  edge.further_slope = per_length * (f[1] + x * (2 * f[2] + 3 * x * f[3]));
  const Axes base = 1 + w.axes[0] * edge.direction[0] + w.axes[1] * edge.direction[1] + w.axes[2] * edge.direction[2];
  edge.lower_powers = MAX_L == 1 ? Axes(1) : MAX_L == 2 ? base : base * base;
  edge.powers = edge.lower_powers * base;
}

void mlip_compute(const float *weights, const float *of_elements, const float *cubics, int64_t kinds_count,
                  const double (*positions)[3], const int *kinds, const int *targets, int64_t all,
                  const int *neighbors, int64_t slots, int64_t first, int64_t last, double *results,
                  int64_t columns, double *total_virial, float *descriptors)
{
  const Weights &w = *(const Weights *) weights;
  const Element *elements = (const Element *) of_elements;
  const Cubic *tables = (const Cubic *) cubics;
  std::vector<Edge> edges(slots + 1);
  for (int64_t i = first; i < last; i++) {
    int count = 0;
    for (const int *j = neighbors + i * slots; j < neighbors + (i + 1) * slots && *j < all; j++) {
      Edge &edge = edges[count];    // which the next one replaces, if this one is too long
      for (int n = 0; n < 3; n++) edge.direction[n] = positions[*j][n] - positions[i][n];
      const float *v = edge.direction;
      edge.length = v[0] * v[0] + v[1] * v[1] + v[2] * v[2];
      edge.target = *j;
      count += edge.length < w.cutoff * w.cutoff;
    }
    Features sums = {}, by_sums;
    Further further = {}, by_further = {};
    float repulsion = 0;
    for (int e = 0; e < count; e++) {
      Edge &edge = edges[e];
      edge.length = std::sqrt(edge.length);
      const float inverse = 1 / edge.length;
      for (float &component : edge.direction) component *= inverse;
      look_up(w, tables + (kinds[i] * kinds_count + kinds[edge.target]) * INTERVALS, edge);
      repulsion += edge.further[REPULSION] * inverse;
    }
    for (int e = 0; e < count; e++) {
      for (int a = 0; a < COMPONENTS; a++) sums[a] += edges[e].powers[a] * edges[e].message;
      further += edges[e].further;
    }
    double *own = results + i * columns;
    own[0] += energy_of(w, elements[kinds[i]], sums, further, by_sums, by_further, descriptors ? (Channels *) descriptors + i : nullptr) + repulsion;

    Axes by_channel[WIDTH] = {};
    for (int a = 0; a < COMPONENTS; a++)
      for (int n = 0; n < WIDTH; n++) by_channel[n][a] = by_sums[a][n];
    float virial[9] = {};
    for (int e = 0; e < count; e++) {
      const Edge &edge = edges[e];
      Axes by_powers = {}, along = {};
      for (int n = 0; n < WIDTH; n++) by_powers += by_channel[n] * edge.message[n], along += by_channel[n] * edge.slope[n];
      const Axes by_base = by_powers * edge.lower_powers * MAX_L;
      const float inverse = 1 / edge.length, *u = edge.direction;
      const float by_u[3] = {sum(by_base * w.axes[0]), sum(by_base * w.axes[1]), sum(by_base * w.axes[2])};
      const float by_length = sum(along * edge.powers) + sum(by_further * edge.further_slope) +
          (edge.further_slope[REPULSION] - edge.further[REPULSION] * inverse) * inverse;
      const float radial = by_length - (by_u[0] * u[0] + by_u[1] * u[1] + by_u[2] * u[2]) * inverse;
      double *theirs = results + int64_t(targets[edge.target]) * columns;
      for (int b = 0; b < 3; b++) {
        const float by_vector = by_u[b] * inverse + radial * u[b];
        own[1 + b] += by_vector, theirs[1 + b] -= by_vector;
        for (int a = 0; a < 3; a++) {
          virial[3 * a + b] += edge.length * u[a] * by_vector;
          if (columns > 4) theirs[4 + 3 * a + b] += edge.length * u[a] * by_vector;
        }
      }
    }
    for (int n = 0; n < 9; n++) total_virial[n] += virial[n];
  }
}
