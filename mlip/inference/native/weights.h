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

  Vec *row(int degree, int input) { return &values[(size_t(degree) * inputs * LANES + input) * outputs]; }

  void operator()(const Vec *x, Vec *y, int atoms, bool adds = false) const {
    for (int c = 0, components = degrees * degrees, depth = inputs * LANES; c < components; c++) {
      const Vec *matrix = &values[size_t(degree(c)) * depth * outputs];
      multiply({floats(x + c * inputs), components * depth}, {matrix, outputs}, {y + c * outputs, components * outputs},
               atoms, depth, outputs, adds);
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
      std::copy_n(&rows[n * to.vectors], to.vectors, forward.row(degree, input));
      for (const int output : to.places)
        floats(backward.row(degree, output))[input] = floats(&rows[n * to.vectors])[output];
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
};

}  // namespace mlip
