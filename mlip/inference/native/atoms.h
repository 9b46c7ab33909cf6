// The work that each atom of a tile does on its own: `Block.updated`, forward and backward.

#pragma once
#include "edges.h"

namespace mlip {

// Features are [atoms, components, vectors]. `backward` needs what the latest `forward` left here.
template <int MAX_L> class AtomWork {
  using Features = typename Sphere<MAX_L>::Features;
  static constexpr int COMPONENTS = Sphere<MAX_L>::COMPONENTS, INVARIANTS = MAX_L + 3;
  static constexpr float OF_DOT[] = {1, 0.577350269f, 0.447213595f, 0.377964473f};  // by degree: 1 / sqrt(2l + 1)

 public:
  explicit AtomWork(int width) : size(vectors_for(width)), mean_of_invariants(1.f / (INVARIANTS * width)) {}

  // Takes the features that enter the block, its messages, and a factor for each atom's messages.
  void forward(const Block &block, int count, const Vec *entering, const Vec *messages, const float *dampings) {
    atoms = count, updates_size = block.updates.vectors;
    block.mix.forward(messages, mixed.data(), atoms);
    for (int atom = 0, n = 0; atom < atoms; atom++)
      for (; n < (atom + 1) * COMPONENTS * size; n++) features[n] = entering[n] + dampings[atom] * mixed[n];
    block.factors.forward(features.data(), factors.data(), atoms);
    for (int atom = 0; atom < atoms; atom++) {
      couple(atom);
      std::copy_n(block.hidden_bias.data(), size, &hidden[atom * size]);
      std::copy_n(block.update_bias.data(), updates_size, &updates[atom * updates_size]);
    }
    block.hidden.forward(invariants.data(), hidden.data(), atoms, true);
    for (int n = 0; n < atoms * size; n++) {
      const Vec open = sigmoid(hidden[n]);
      slopes[n] = open * (1 + hidden[n] * (1 - open)), hidden[n] *= open;
    }
    block.update.forward(hidden.data(), updates.data(), atoms, true);
  }

  // Writes the scalars that leave the last block.
  void descriptors(int atom, Vec *scalars) const {
    for (int v = 0; v < size; v++) scalars[v] = features[place(atom, 0, v)] + updates[atom * updates_size + v];
  }

  // Writes the features that leave any other block.
  void output(const Block &block, Vec *leaving) {
    std::copy_n(features.data(), atoms * COMPONENTS * size, leaving);
    for (int atom = 0; atom < atoms; atom++) {
      descriptors(atom, leaving + place(atom, 0, 0));
      for (int c = 0; c < COMPONENTS; c++)
        for (int v = 0; v < size; v++)
          gated[place(atom, c, v)] = products[place(atom, c, v)] + left(atom, c, v) * updates[gate(atom, c, v)];
    }
    block.output.forward(gated.data(), leaving, atoms, true);
  }

  // Turns the derivative by the features that leave into that by those that enter, and gives two more.
  void backward(const Block &block, Vec *by_features, Vec *by_messages, const float *dampings, float *by_dampings) {
    Vecs &by_gated = gated, &by_hidden = hidden;
    if (!block.is_last) block.output.backward(by_features, by_gated.data(), atoms);
    std::fill_n(by_updates.data(), atoms * updates_size, Vec{});
    for (int atom = 0; atom < atoms; atom++) {
      std::copy_n(by_features + place(atom, 0, 0), size, &by_updates[atom * updates_size]);
      for (int c = 0; c < COMPONENTS && !block.is_last; c++)
        for (int v = 0; v < size; v++) by_updates[gate(atom, c, v)] += by_gated[place(atom, c, v)] * left(atom, c, v);
    }
    block.update.backward(by_updates.data(), by_hidden.data(), atoms);
    for (int n = 0; n < atoms * size; n++) by_hidden[n] *= slopes[n];
    block.hidden.backward(by_hidden.data(), by_invariants.data(), atoms);
    for (int atom = 0; atom < atoms; atom++) couple_backward(atom, !block.is_last, by_features);
    block.factors.backward(factors.data(), by_features, atoms, true);
    for (int atom = 0, n = 0; atom < atoms; atom++) {
      Vec total = {};
      for (; n < (atom + 1) * COMPONENTS * size; n++)
        total += by_features[n] * mixed[n], mixed[n] = dampings[atom] * by_features[n];
      by_dampings[atom] = sum(total);
    }
    block.mix.backward(mixed.data(), by_messages, atoms);
  }

 private:
  const int size;
  const float mean_of_invariants;
  int atoms = 0, updates_size = 0;
  float bounds[Tile::MOST];
  Vecs mixed = room(COMPONENTS), features = mixed, products = mixed, gated = mixed, factors = room(2 * COMPONENTS);
  Vecs invariants = room(INVARIANTS), by_invariants = invariants, updates = invariants, by_updates = invariants;
  Vecs hidden = room(1), slopes = hidden;

  Vecs room(int groups) const { return Vecs(size_t(Tile::MOST) * groups * size); }
  int place(int atom, int component, int v) const { return (atom * COMPONENTS + component) * size + v; }
  int gate(int atom, int component, int v) const { return atom * updates_size + (1 + degree(component)) * size + v; }
  Vec &left(int atom, int component, int v) { return factors[(atom * COMPONENTS + component) * 2 * size + v]; }
  Vec &right(int atom, int component, int v) { return left(atom, component, size + v); }

  // Sets an atom's products, and its invariants, which are bounded.
  void couple(int atom) {
    Vec *own = &invariants[atom * INVARIANTS * size], squares = {};
    for (int v = 0; v < size; v++) {
      Features a, b, product = {};
      Vec found[INVARIANTS] = {features[place(atom, 0, v)]};
      UNROLLED_FOR (int c = 0; c < COMPONENTS; c++) a[c] = left(atom, c, v), b[c] = right(atom, c, v);
      Sphere<MAX_L>::add_product(a, b, product);
      UNROLLED_FOR (int c = 0; c < COMPONENTS; c++) {
        products[place(atom, c, v)] = product[c];
        found[1 + degree(c)] += OF_DOT[degree(c)] * a[c] * b[c];
        found[INVARIANTS - 1] += 1.f / COMPONENTS * product[c] * features[place(atom, c, v)];
      }
      UNROLLED_FOR (int n = 0; n < INVARIANTS; n++) own[n * size + v] = found[n], squares += found[n] * found[n];
    }
    bounds[atom] = 1 / std::sqrt(1 + mean_of_invariants * sum(squares));
    for (int n = 0; n < INVARIANTS * size; n++) own[n] *= bounds[atom];
  }

  // Replaces an atom's factors by the derivatives by them, and adds to `by_features`.
  void couple_backward(int atom, bool has_gates, Vec *by_features) {
    Vec *own = &invariants[atom * INVARIANTS * size], *by_own = &by_invariants[atom * INVARIANTS * size], along = {};
    for (int n = 0; n < INVARIANTS * size; n++) along += by_own[n] * own[n];
    const float shrinking = mean_of_invariants * sum(along);
    for (int n = 0; n < INVARIANTS * size; n++) by_own[n] = bounds[atom] * (by_own[n] - shrinking * own[n]);
    for (int v = 0; v < size; v++) {
      const Vec by_triple = 1.f / COMPONENTS * by_own[(INVARIANTS - 1) * size + v];
      Features a, b, by_a, by_b, by_product;
      by_features[place(atom, 0, v)] += by_own[v];
      UNROLLED_FOR (int c = 0; c < COMPONENTS; c++) {
        const int n = place(atom, c, v);
        const Vec by_dot = OF_DOT[degree(c)] * by_own[(1 + degree(c)) * size + v];
        a[c] = left(atom, c, v), b[c] = right(atom, c, v), by_a[c] = by_dot * b[c], by_b[c] = by_dot * a[c];
        by_product[c] = by_triple * features[n], by_features[n] += by_triple * products[n];
        if (has_gates) by_product[c] += gated[n], by_a[c] += gated[n] * updates[gate(atom, c, v)];
      }
      Sphere<MAX_L>::add_product(by_product, b, by_a), Sphere<MAX_L>::add_product(by_product, a, by_b);
      UNROLLED_FOR (int c = 0; c < COMPONENTS; c++) left(atom, c, v) = by_a[c], right(atom, c, v) = by_b[c];
    }
  }
};

}  // namespace mlip
