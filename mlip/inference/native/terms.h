// What stands around the network: the terms of mlip/models/terms, and the uncertainty of mlip/models/uncertainty.py.

#pragma once
#include "arrays.h"

namespace mlip {

// The functions of an edge that an atom only sums. SWITCH is the closeness of `Network`, CLOSENESS that of `Cohesion`.
enum Sum { DENSITY, PAIR_ENERGY, SWITCH, CLOSENESS, BONDS, STRENGTH, SUMS };
using Sums = float[SUMS];

// It goes on smoothly beyond 1, which the tables need. So the order must be a whole number.
inline double envelope(const Numbers &power_and_order, double fraction) {
  return std::pow(1 - std::pow(std::abs(fraction), power_and_order[0]), power_and_order[1]);
}

struct Binding {
  Arrays &file;  // here and below, only while it is read
  const size_t kinds;

  const float limit = file.number("energy_limit"), scale = file.number("energy_scale");
  const float steepness = file.number("switch_steepness");
  const double state_energy = file.or_zeros("state_energy", 1)[0];
  const Numbers offsets = file.or_zeros("offsets", kinds), bindings = file.take("binding_energies", kinds);
  const Numbers references = file.or_zeros("reference_energies", kinds);
  const Numbers lone_atoms = file.or_zeros("lone_atoms", 2 * kinds);  // whether its energy is known, and that energy
  const Numbers cohesion = file.or_zeros("cohesion", 3), gates = file.or_zeros("gates", 3 * kinds);

  // Returns an atom's energy from the network's `output`. Here and elsewhere, `by_x` is the energy's derivative by x.
  double energy(int kind, int64_t frame_size, float output, const Sums &sums, float &by_output, Sums &by_sums) const {
    const float share = std::tanh((output + sums[PAIR_ENERGY] + float(offsets[kind])) * scale / limit);
    float gate = 1;
    double energy = references[kind] + state_energy / frame_size;
    energy += cohesion[1] ? cohesive(kind, limit * share, sums, gate, by_sums)
                          : switched(bindings[kind], limit * share, sums, gate, by_sums);
    if (frame_size == 1 && lone_atoms[2 * kind]) {
      const double bonded = std::tanh(steepness * sums[SWITCH]), lone = lone_atoms[2 * kind + 1];
      for (float &by_sum : by_sums) by_sum *= bonded;
      by_sums[SWITCH] += (energy - lone) * steepness * (1 - bonded * bonded);
      energy = lone + bonded * (energy - lone), gate *= bonded;
    }
    by_sums[PAIR_ENERGY] = by_output = gate * scale * (1 - share * share);
    return energy;
  }

  float switched(float binding, float learned, const Sums &sums, float &gate, Sums &by_sums) const {
    if (binding) gate = std::tanh(steepness * sums[SWITCH]);
    by_sums[SWITCH] = (binding + learned) * steepness * (1 - gate * gate);
    return gate * (binding + learned);
  }

  float cohesive(int kind, float learned, const Sums &sums, float &gate, Sums &by_sums) const {
    const float opening = cohesion[0], onset = cohesion[1], sharpness = cohesion[2], binding = bindings[kind];
    const float bond_scale = gates[3 * kind], exponent = gates[3 * kind + 1], reach = gates[3 * kind + 2];
    const float count = sums[BONDS], per_bond = bond_scale * std::pow(count + onset, exponent);
    const float filled = count * per_bond, cube = filled * filled * filled, levelling = 1 / (1 + cube * filled);
    const float factor = per_bond * std::sqrt(std::sqrt(levelling)), strength = sums[STRENGTH] * factor;
    const float short_of_knee = sharpness * (1 - strength), tail = std::exp(-std::abs(short_of_knee));
    const float level = 1 - (std::max(short_of_knee, 0.f) + std::log1p(tail)) / sharpness;
    const float bound = level * (1 + level) / 2, slope = (short_of_knee > 0 ? 1 : tail) / (1 + tail);
    gate = std::tanh(opening * bound + reach * sums[CLOSENESS]);
    const float by_opening = learned * (1 - gate * gate);
    const float by_strength = (binding + by_opening * opening) * (level + 0.5f) * slope;
    by_sums[CLOSENESS] = by_opening * reach;
    by_sums[STRENGTH] = by_strength * factor;
    by_sums[BONDS] = by_strength * strength * levelling * (exponent / (count + onset) - cube * per_bond);
    return bound * binding + gate * learned;
  }
};

// It acts on few pairs and ends too abruptly for a table, so it is worked out as it comes.
struct Repulsion {
  Arrays &file;
  const size_t kinds;
  const double cutoff;

  const Numbers radii = file.or_zeros("repulsion_radii", kinds), charges = file.or_zeros("nuclear_charges", kinds);
  const Numbers screenings = file.or_zeros("screenings", kinds), shape = file.or_zeros("repulsion_envelope", 2);
  const Numbers weights = file.take("screening_weights"), rates = file.take("screening_rates", weights.size());

  double end(int kind, int other) const { return std::min(radii[kind] + radii[other], cutoff); }

  double half(int kind, int other, double length) const {
    double screened = 0;
    for (size_t n = 0; n < weights.size(); n++)
      screened += weights[n] * std::exp(-rates[n] * length * (screenings[kind] + screenings[other]));
    return charges[kind] * charges[other] / length * screened * envelope(shape, length / end(kind, other)) / 2;
  }
};

struct Uncertainty {
  Arrays &file;
  const size_t kinds, width;

  static constexpr size_t MOST_FEATURES = 64, MOST_EXAMPLES = 256;
  const Numbers scales = file.take("uncertainty.scales", file.size_of("uncertainty.scales") ? kinds : 0);
  const size_t step = (width - 1) / MOST_FEATURES + 1, features = (width - 1) / step + 1,
               rows = scales.size() * features;
  const size_t count = std::clamp<size_t>(file.size_of("uncertainty.examples") / (kinds * features), 1, MOST_EXAMPLES);
  const Numbers centers = file.take("uncertainty.centers", rows);
  const Numbers whitening = file.take("uncertainty.whitening", rows *features);
  const Numbers examples = file.take("uncertainty.examples", rows *count);  // [kinds, features, count]
  const Numbers law = file.or_zeros("uncertainty.law", 5);                  // the center's weight, floors and powers

  double of(int kind, const float *descriptors, const double *force) const {
    double whitened[MOST_FEATURES] = {}, from_examples[MOST_EXAMPLES] = {}, from_center = 0;
    for (size_t m = 0, row = kind * features; m < features; m++, row++)
      for (size_t n = 0; n < features; n++)
        whitened[n] += (descriptors[m * step] - centers[row]) * whitening[row * features + n];
    for (size_t m = 0, row = kind * features; m < features; m++, row++) {
      from_center += whitened[m] * whitened[m];
      for (size_t n = 0; n < count; n++) from_examples[n] += std::pow(whitened[m] - examples[row * count + n], 2);
    }
    const double square = *std::min_element(from_examples, from_examples + count) + law[0] * from_center + law[1];
    const double size = std::hypot(force[0], force[1], force[2]);
    return scales[kind] * std::pow(square, law[3] / 2) * std::pow(1 + size / law[2], law[4]);
  }
};

}  // namespace mlip
