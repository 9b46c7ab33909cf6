// All that an edge brings is a harmonic times a function of its length and its two elements. Those functions are
// tabulated as quintic B-splines, which need a tenth of the memory of cubics, for the pairs of elements that occur.

#pragma once
#include "terms.h"
#include "weights.h"

namespace mlip {

struct Table {
  float knots_per_length = 0;
  Vecs rows;  // a length in the interval n takes the six from n on
};

// Writes the weights of those six rows at `x` from 0 to 1 in the interval, and then their derivatives times `rate`.
inline void spline_weights(Vec x, Vec rate, Vec *weights, size_t stride) {
  static constexpr float BY_POWER[6][6] = {{1, -5, 10, -10, 5, -1},  {26, -50, 20, 20, -20, 5},
                                           {66, 0, -60, 0, 30, -10}, {26, 50, 20, -20, -20, 10},
                                           {1, 5, 10, 10, 5, -5},    {0, 0, 0, 0, 0, 1}};
  UNROLLED_FOR (int row = 0; row < 6; row++) {
    Vec weight = Vec{} + BY_POWER[row][5] / 120, slope = {};
    UNROLLED_FOR (int power = 4; power >= 0; power--)
      slope = slope * x + weight, weight = weight * x + BY_POWER[row][power] / 120;
    weights[row * stride] = weight, weights[(6 + row) * stride] = slope * rate;
  }
}

// Follows `Tesseral.forward` for one edge, in double precision.
struct Tables {
  Arrays &file;  // only while it is read
  const size_t kinds, width, whole, layers;
  const double cutoff;

  static constexpr size_t MOST_BYTES = 1 << 29;  // beyond which the tables that a call does not need are dropped
  // A row holds the first block's weights, the `Sums`, and then the weights of each later block.
  const int vectors = vectors_for(width), later = vectors + vectors_for(whole), first = vectors + vectors_for(SUMS);
  const int columns = first + (layers - 1) * later;
  const size_t hidden = file.number("radial_width", 1, 1 << 16);
  const double gain = file.number("radial_gain"), contact_rate = file.number("contact_rate");
  const double steepness = file.number("pair_steepness");
  const Numbers bessels = file.take("bessel_sizes"), contacts = file.take("contact_sizes");
  const Numbers to_hidden = file.take("radial.0", (1 + bessels.size() + contacts.size()) * hidden);  // biases first
  const Numbers to_radial = file.take("radial.1", (1 + hidden) * hidden);
  const Numbers to_weights = file.take("radial.2", (1 + hidden) * (width + (layers - 1) * (width + whole)));
  const Numbers radii = file.take("radii", kinds), shares = file.take("radial_shares", kinds *hidden);
  const Numbers senders = file.take("senders", kinds *width), receivers = file.take("receivers", kinds *width);
  const Numbers density = file.or_zeros("density", hidden), pairs = file.or_zeros("pair_weights", kinds *hidden);
  const Numbers bonds = file.or_zeros("bonds", 3 * kinds * kinds), shape = file.take("envelope", 2);
  const Numbers switch_shape = file.take("switch_envelope", 2), bond_shape = file.or_zeros("cohesion_envelope", 2);
  std::vector<Table> of_pairs = std::vector<Table>(kinds * kinds);
  size_t bytes = 0;

  int start_of(int block) const { return block ? first + (block - 1) * later : 0; }

  void provide(const std::vector<char> &is_needed) {  // by pair
    for (size_t pair = 0; pair < of_pairs.size(); pair++) {
      if (is_needed[pair] ? !of_pairs[pair].rows.empty() : bytes < MOST_BYTES) continue;
      bytes -= of_pairs[pair].rows.size() * sizeof(Vec);
      of_pairs[pair] = is_needed[pair] ? tabulate(pair / kinds, pair % kinds) : Table();
      bytes += of_pairs[pair].rows.size() * sizeof(Vec);
    }
  }

  Table tabulate(int kind, int other) const {
    constexpr int MARGIN = 22;  // knots at each end, over which the filter below forgets where it began
    // The functions of small atoms vary fastest.
    const int intervals = std::clamp(40 * cutoff / std::max(radii[kind] + radii[other], 0.1), 96., 1024.);
    const size_t size = columns * LANES, knots = intervals + 6, all = (knots + 2 * MARGIN) * size;
    Numbers values(all);
    for (size_t n = 0; n < all / size; n++)
      sample(kind, other, (n - 2. - MARGIN) * cutoff / intervals + 1e-12, &values[n * size]);
    // The spline passes through the values once its own blur is undone (Unser et al., IEEE Trans. PAMI 13, 277).
    for (const double pole : {-0.4305753470999738, -0.04309628820326465}) {
      for (size_t n = size; n < all; n++) values[n] = (1 - pole) * values[n] + pole * values[n - size];
      for (size_t n = all - size; n--;) values[n] = (1 - pole) * values[n] + pole * values[n + size];
    }
    Table table{float(intervals / cutoff), Vecs(knots * columns)};
    std::copy_n(&values[MARGIN * size], knots * size, floats(table.rows.data()));
    return table;
  }

  void sample(int kind, int other, double length, double *row) const {
    const double fraction = length / cutoff, ratio = length / (radii[kind] + radii[other]);
    const double contact = std::exp(-contact_rate * ratio * ratio), fading = gain * envelope(shape, fraction);
    Numbers basis;
    for (size_t n = 0; n < bessels.size(); n++)
      basis.push_back(bessels[n] * std::sin(fraction * (n + 1) * M_PI) / fraction);
    for (size_t n = 0; n < contacts.size(); n++) basis.push_back(contacts[n] * std::cos(contact * (n + 1) * M_PI));
    Numbers radial = silu(affine(to_radial, silu(affine(to_hidden, basis))));
    double *sums = row + vectors * LANES;
    for (size_t n = 0; n < hidden; n++) {
      radial[n] *= fading * (shares[kind * hidden + n] + shares[other * hidden + n]);
      sums[DENSITY] += radial[n] * density[n];
      sums[PAIR_ENERGY] += radial[n] * pairs[kind * hidden + n];
    }
    const double *bond = &bonds[3 * (kind * kinds + other)];
    sums[DENSITY] *= sums[DENSITY], sums[PAIR_ENERGY] *= std::exp(steepness * (1 - ratio));
    sums[SWITCH] = envelope(switch_shape, fraction), sums[CLOSENESS] = envelope(bond_shape, fraction);
    sums[BONDS] = sums[CLOSENESS] / (1 + std::exp(bond[1] * length - bond[0])), sums[STRENGTH] = sums[BONDS] * bond[2];

    const Numbers weights = affine(to_weights, radial);
    for (size_t n = 0; n < width; n++) row[n] = weights[n] * senders[other * width + n] * receivers[kind * width + n];
    for (size_t block = 1, n = width; block < layers; block++, n += width + whole) {
      std::copy_n(&weights[n], width, row + start_of(block) * LANES);
      std::copy_n(&weights[n] + width, whole, row + (start_of(block) + vectors) * LANES);
    }
  }

  static Numbers affine(const Numbers &matrix, const Numbers &x) {
    Numbers y(matrix.begin(), matrix.begin() + matrix.size() / (1 + x.size()));
    for (size_t m = 0; m < x.size(); m++)
      for (size_t n = 0; n < y.size(); n++) y[n] += x[m] * matrix[(1 + m) * y.size() + n];
    return y;
  }

  static Numbers silu(Numbers values) {
    for (double &value : values) value /= 1 + std::exp(-value);
    return values;
  }
};

}  // namespace mlip
