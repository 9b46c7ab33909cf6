// The work on the edges of a tile of atoms: `ElementMessages` and `FeatureMessages`, forward and backward.
//
// An atom only ever reads from its neighbours, and writes to itself and its own edges. That holds backward too: an edge
// has the same weights from both ends, so the derivative by what was sent is gathered just as the messages were.

#pragma once
#include "tables.h"

namespace mlip {

// So few atoms that their features stay in the cache while each matrix passes over them.
struct Tile {
  static constexpr int MOST = 12;
  int first = 0, atoms = 0;
  int starts[MOST + 1] = {};  // of each atom's edges
  std::vector<Edge> edges;
};

// Features are [atoms, components, vectors]. A name that begins with `all` has rows for all atoms, not just the tile's.
template <int MAX_L> class EdgeWork {
  using Features = typename Sphere<MAX_L>::Features;
  static constexpr int COMPONENTS = Sphere<MAX_L>::COMPONENTS, ANGULAR = vectors_for(COMPONENTS - 1);

 public:
  explicit EdgeWork(const Tables &tables) : tables(tables), read(tables.vectors), transposed(read * LANES * ANGULAR) {}

  // Works out each edge's harmonics and its place in its table, for many edges at once.
  void begin(Tile &chosen, const int *all_kinds) {
    tile = &chosen, count = tile->edges.size(), groups = vectors_for(count);
    grow(harmonics, COMPONENTS * groups + 1), grow(splines, 12 * groups), grow(directions, 3 * groups);
    grow(rows, count), grow(by_lengths, groups), grow(by_harmonics, groups * LANES * ANGULAR + 1);
    for (int atom = 0; atom < tile->atoms; atom++)
      for (int e = tile->starts[atom]; e < tile->starts[atom + 1]; e++) {
        const Edge &edge = tile->edges[e];
        const Table &table = tables.of_pairs[all_kinds[tile->first + atom] * tables.kinds + all_kinds[edge.neighbor]];
        const float place = edge.length * table.knots_per_length;
        rows[e] = &table.rows[size_t(place) * tables.columns];
        at(splines, 0, e) = place - int(place), at(splines, 1, e) = table.knots_per_length;
        for (int axis = 0; axis < 3; axis++) at(directions, axis, e) = edge.direction[axis];
      }
    for (int g = 0; g < groups; g++) {
      Features found = {};
      spline_weights(splines[g], splines[groups + g], &splines[g], groups);
      Sphere<MAX_L>::add_harmonics({directions[g], directions[groups + g], directions[2 * groups + g]}, found);
      for (int c = 0; c < COMPONENTS; c++) harmonics[c * groups + g] = found[c];
    }
  }

  // Sets each edge's weights to those of a block, and perhaps their slopes.
  template <bool SLOPES> void look_up(int block, bool sends_only_vectors) {
    only_vectors = sends_only_vectors;
    size = block ? tables.later : tables.first, has_slopes = SLOPES;
    grow(weights, size_t(count) * size + 1), grow(slopes, weights.size());
    const ptrdiff_t start = tables.start_of(block), columns = tables.columns;
    for (int e = 0; e < count; e++) {
      float shares[12];
      UNROLLED_FOR (int k = 0; k < (SLOPES ? 12 : 6); k++) shares[k] = at(splines, k, e);
      for (int v = 0; v < size; v++) {
        const Vec *column = rows[e] + start + v;
        Vec weight = shares[0] * *column, slope = SLOPES ? shares[6] * *column : Vec{};
        UNROLLED_FOR (int k = 1; k < 6; k++) {
          weight += shares[k] * column[k * columns];
          if (SLOPES) slope += shares[6 + k] * column[k * columns];
        }
        weights[e * size + v] = weight;
        if (SLOPES) slopes[e * size + v] = slope;
      }
    }
  }

  void scale_by_coordinate(int axis) {
    for (int e = 0; e < count; e++)
      for (int v = 0; v < size; v++) weights[e * size + v] *= tile->edges[e].length * tile->edges[e].direction[axis];
  }

  // Sums the first block's messages, and each atom's `Sums`.
  void gather_elements(Vec *messages, Sums *sums) {
    for (int atom = 0; atom < tile->atoms; atom++) {
      expand(atom, messages, read);
      Vec total[vectors_for(SUMS)] = {};
      for (int e = tile->starts[atom]; e < tile->starts[atom + 1]; e++)
        for (int v = 0; v < vectors_for(SUMS); v++) total[v] += weights[e * size + read + v];
      std::memcpy(sums[atom], total, sizeof(Sums));
    }
  }

  // Sums a later block's messages. The weights and slopes are left multiplied by what was read along each edge.
  void gather_features(const Vec *all_sent, Vec *messages) {
    for (int atom = 0; atom < tile->atoms; atom++) {
      const int first = tile->starts[atom], end = tile->starts[atom + 1];
      for (int e = first; e < end; e++)
        project<-1>(e, of_neighbor(all_sent, e), size, [&](int v, Vec along) {
          weights[e * size + v] *= along;
          if (has_slopes) slopes[e * size + v] *= along;
        });
      expand(atom, messages, size);
      for (int v = read; v < size; v++) {
        Features whole = {};
        for (int e = first; e < end; e++)
          each_whole([&](int c) { whole[c] += weights[e * size + v] * of_neighbor(all_sent, e)[c * size + v]; });
        UNROLLED_FOR (int c = 0; c < COMPONENTS; c++) messages[(atom * COMPONENTS + c) * size + v] = whole[c];
      }
    }
  }

  void clear_derivatives() {
    std::fill_n(by_lengths.data(), groups, Vec{}), std::fill_n(by_harmonics.data(), groups * LANES * ANGULAR, Vec{});
  }

  // Adds the derivative by the edges' harmonics of the dot product of the gathered messages with `own`.
  void by_directions(const Vec *own, int stride) {
    for (int atom = 0; atom < tile->atoms; atom++) {
      for (int v = 0; v < read; v++) {
        Vec given[ANGULAR * LANES] = {};  // without the first harmonic, which is a constant
        UNROLLED_FOR (int c = 1; c < COMPONENTS; c++) given[c - 1] = own[(atom * COMPONENTS + c) * stride + v];
        transpose(given, &transposed[v * LANES * ANGULAR]);
      }
      const int first = tile->starts[atom], edges = tile->starts[atom + 1] - first;
      multiply({floats(&weights[first * size]), size * LANES}, {transposed.data(), ANGULAR},
               {&by_harmonics[first * ANGULAR], ANGULAR}, edges, read * LANES, ANGULAR, true);
    }
  }

  // Adds the derivative by the edges' lengths. The first block has `by_sums`, and a later one `all_sent`.
  void by_weights(const Vec *by_messages, int stride, const Sums *by_sums, const Vec *all_sent) {
    for (int atom = 0; atom < tile->atoms; atom++) {
      const Vec *own = by_messages + atom * COMPONENTS * stride;
      Vec of_sums[vectors_for(SUMS)] = {};
      if (!all_sent) std::memcpy(of_sums, by_sums[atom], sizeof(Sums));
      for (int e = tile->starts[atom]; e < tile->starts[atom + 1]; e++) {
        Vec total = {};
        project<1>(e, own, stride, [&](int v, Vec along) { total += slopes[e * size + v] * along; });
        for (int v = read; v < size; v++) {
          Vec by_weight = all_sent ? Vec{} : of_sums[v - read];
          if (all_sent)
            each_whole([&](int c) { by_weight += own[c * size + v] * of_neighbor(all_sent, e)[c * size + v]; });
          total += slopes[e * size + v] * by_weight;
        }
        at(by_lengths, 0, e) += sum(total);
      }
    }
  }

  // Adds all those derivatives to the edges' gradients.
  void finish() {
    for (int g = 0; g < groups; g++) {
      const Vec u[3] = {directions[g], directions[groups + g], directions[2 * groups + g]};
      Features by_own = {};
      Vec by_u[3] = {};
      UNROLLED_FOR (int c = 1; c < COMPONENTS; c++)
        UNROLLED_FOR (int n = 0; n < LANES; n++) by_own[c][n] = floats(&by_harmonics[(g * LANES + n) * ANGULAR])[c - 1];
      Sphere<MAX_L>::add_gradient(u, by_own, by_u);
      const Vec along = by_u[0] * u[0] + by_u[1] * u[1] + by_u[2] * u[2];
      for (int n = 0; n < std::min<int>(LANES, count - g * LANES); n++) {
        Edge &edge = tile->edges[g * LANES + n];
        const float inverse = 1 / edge.length, radial = by_lengths[g][n] - along[n] * inverse;
        for (int axis = 0; axis < 3; axis++) edge.gradient[axis] += by_u[axis][n] * inverse + radial * u[axis][n];
      }
    }
  }

 private:
  const Tables &tables;
  const int read;  // of an edge's `size` vectors of weights, so many are for the channels that are read along it
  Tile *tile = nullptr;
  ptrdiff_t count = 0, groups = 0, size = 0;
  bool has_slopes = false, only_vectors = false;
  std::vector<const Vec *> rows;
  Vecs directions, harmonics, splines, by_lengths;  // [fields, groups]: a lane is an edge
  Vecs transposed, weights, slopes, by_harmonics;   // the last three are [edges, vectors]

  float &at(Vecs &fields, ptrdiff_t field, ptrdiff_t edge) {
    return floats(fields.data())[field * groups * LANES + edge];
  }

  const Vec *of_neighbor(const Vec *all, int edge) const {
    return all + size_t(tile->edges[edge].neighbor) * COMPONENTS * size;
  }

  template <class Take>
  __attribute__((always_inline)) void each_whole(Take take) const {  // component that is sent whole
    UNROLLED_FOR (int c = 1; c < 4; c++) take(c);
    if (only_vectors) return;
    UNROLLED_FOR (int c = 4; c < COMPONENTS; c++) take(c);
    take(0);
  }

  // Hands `take` each vector of the features as seen along the edge, or with SIGN -1 from its other end.
  template <int SIGN, class Take> void project(int edge, const Vec *features, ptrdiff_t stride, Take take) {
    float shares[COMPONENTS];
    UNROLLED_FOR (int c = 1; c < COMPONENTS; c++) shares[c] = at(harmonics, c, edge);
    for (int v = 0; v < read; v++) {
      Vec even = features[v], odd = {};
      UNROLLED_FOR (int c = 1; c < COMPONENTS; c++)
        (degree(c) % 2 ? odd : even) += shares[c] * features[c * stride + v];
      take(v, SIGN > 0 ? even + odd : even - odd);
    }
  }

  void expand(int atom, Vec *messages, int stride) {
    const int first = tile->starts[atom], edges = tile->starts[atom + 1] - first;
    multiply({&at(harmonics, 0, first), groups * LANES}, {&weights[first * size], size},
             {messages + atom * COMPONENTS * stride, stride}, COMPONENTS, edges, read, false);
  }
};

}  // namespace mlip
