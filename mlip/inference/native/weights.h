// The weights of the network's blocks, with each group of channels padded by zeros to whole vectors.

#pragma once
#include "arrays.h"
#include "sphere.h"

namespace mlip {

struct Channels {
  std::vector<int> places;  // of each channel, among the floats of the padded groups
  int vectors = 0;

  explicit Channels(const std::vector<int> &groups) {
    for (const int group : groups) {
      for (int n = 0; n < group; n++) places.push_back(vectors * LANES + n);
      vectors += vectors_for(group);
    }
  }

  // Reads `rows` rows of these channels.
  Vecs read(Arrays &file, const std::string &name, size_t rows = 1) const {
    const Numbers numbers = file.take(name, rows * places.size());
    Vecs padded(rows * vectors);
    for (size_t n = 0; n < numbers.size(); n++)
      floats(&padded[n / places.size() * vectors])[places[n % places.size()]] = numbers[n];
    return padded;
  }
};

// Mixes the channels of features [atoms, components, channels], with a matrix for each degree. Scalars have one.
struct Matrices {
  int degrees = 0, inputs = 0, outputs = 0;  // the last two count vectors
  Vecs values;
  int depths[4] = {}, columns[4] = {};  // by degree: the floats and vectors beyond which a matrix is zero

  void set(int degree, int input, int output, float value) {
    if (!value) return;
    floats(&values[(size_t(degree) * inputs * LANES + input) * outputs])[output] = value;
    depths[degree] = std::max(depths[degree], input + 1);
    columns[degree] = std::max(columns[degree], output / LANES + 1);
  }

  void operator()(const Vec *x, Vec *y, int atoms, bool adds = false) const {
    for (int c = 0, components = degrees * degrees; c < components; c++) {
      const int d = degree(c);
      const Rows<Vec> to{y + c * outputs, components * outputs};
      multiply({floats(x + c * inputs), components * inputs * LANES},
               {&values[size_t(d) * inputs * LANES * outputs], outputs}, to, atoms, depths[d], columns[d], adds);
      for (int atom = 0; atom < atoms && !adds && columns[d] < outputs; atom++)
        std::fill_n(to.from(atom, columns[d]).first, outputs - columns[d], Vec{});
    }
  }
};

struct Linear {
  Matrices forward, backward;

  Linear(Arrays &file, const std::string &name, int degrees, const Channels &from, const Channels &to) {
    const size_t inputs = from.places.size(), size = size_t(degrees) * from.vectors * to.vectors * LANES;
    const Vecs rows = to.read(file, name, degrees * inputs);
    forward = {degrees, from.vectors, to.vectors, Vecs(size)};
    backward = {degrees, to.vectors, from.vectors, Vecs(size)};
    for (size_t n = 0; n < degrees * inputs; n++) {
      const int degree = n / inputs, input = from.places[n % inputs];
      for (const int output : to.places) {
        const float value = floats(&rows[n * to.vectors])[output];
        forward.set(degree, input, output, value), backward.set(degree, output, input, value);
      }
    }
  }
};

// See mlip/models/architectures/tesseral_export.py, which folds all constant factors into the matrices.
struct Block {
  Arrays &file;  // only while it is read
  const std::string name;
  const int degrees, width, whole;  // the last is the number of channels that are sent whole
  const bool is_first, is_last;

  const Channels features{{width}}, messages{{width, whole}}, invariants{std::vector<int>(degrees + 2, width)};
  const Channels updates{std::vector<int>(is_last ? 1 : degrees + 1, width)};  // of the scalars, then a degree's gates
  const Linear source{file, name + "source", is_first ? 0 : degrees, features, messages};
  const Linear mix{file, name + "mix", degrees, messages, features};
  const Linear factors{file, name + "factors", degrees, features, Channels({width, width})};
  const Linear hidden{file, name + "hidden", 1, invariants, features};
  const Linear update{file, name + "update", 1, features, updates};
  const Linear output{file, name + "output", is_last ? 0 : degrees, features, features};
  const Vecs hidden_bias = features.read(file, name + "hidden_bias");
  const Vecs update_bias = updates.read(file, name + "update_bias");

  // Before version 3, only vectors were sent whole, so the weights of the other degrees are zero.
  bool sends_only_vectors() const {
    const auto is_unused = [&](int d) {
      return std::max(source.forward.columns[d], mix.backward.columns[d]) <= features.vectors;
    };
    return is_unused(0) && is_unused(2) && is_unused(3);
  }
};

}  // namespace mlip
