// Refuse a script that LAMMPS would run without complaint, and to a wrong result. It is a part of pair_mlip.cpp.
// checks.py does the same for the models that run in torch. Each function returns the cause, or nothing.

using Words = std::vector<std::string>;

// LAMMPS does not tell a pair style what a fix or a compute was given. So for the styles that are checked, `note`
// stands before LAMMPS's own constructor.
template <class Made> struct Noted {
  using Creator = Made *(*)(LAMMPS *, int, char **);
  static inline std::map<std::string, Creator> creators;  // by style
  static inline std::map<std::string, Words> lines;       // by ID and style

  static Made *note(LAMMPS *lmp, int count, char **words) {
    lines[std::string(words[0]) + " " + words[2]] = Words(words, words + count);
    return creators.at(words[2])(lmp, count, words);
  }

  static void intercept(std::map<std::string, Creator> &known, const Words &styles) {
    for (const std::string &style : styles)
      if (known.count(style) && known[style] != note) creators[style] = std::exchange(known[style], note);
  }

  static void collect(const std::vector<Made *> &defined, std::vector<Words> &found) {
    for (const Made *one : defined)
      if (auto line = lines.find(std::string(one->id) + " " + one->style); line != lines.end())
        found.push_back(line->second);
  }
};

// `kinds` are by type.
std::string wrong_mass(const Atom &atom, const mlip::Engine &engine, const std::vector<int> &kinds) {
  const auto fits = [&](int type, int kind) {
    return kind >= 0 && std::abs(atom.mass[type] - engine.masses[kind]) <= 0.002 + 1e-3 * engine.masses[kind];
  };
  for (int type = 1; type <= atom.ntypes && !atom.rmass_flag; type++)
    for (const int other : kinds) {
      if (kinds[type] < 0 || !atom.mass_setflag[type] || fits(type, kinds[type]) || !fits(type, other)) continue;
      // A round number, or an isotope such as carbon-14 beside nitrogen, fits by chance if the other has its own.
      const double mass = atom.mass[type], own = engine.masses[kinds[type]], rest = std::abs(mass - std::round(mass));
      bool is_chance = false;
      for (int n = 1; n <= atom.ntypes; n++) is_chance |= kinds[n] == other && fits(n, other);
      if (is_chance && (rest == 0 || (rest < 0.1 && std::abs(mass / own - 1) < 0.2))) continue;
      return fmt::format(
          "pair_coeff names the atom type {0} {1}, but its mass of {2:g} is that of {3}; list the "
          "elements in the order of the types, or set `mass {0} {4:g}`",
          type, engine.symbols[kinds[type]], mass, engine.symbols[other], own);
    }
  return "";
}

std::string inexact_flux(const Words &words, const Modify &modify) {
  const Compute *stress = modify.get_compute_by_id(words.back());
  if (words[2] != "heat/flux" || !stress || stress->pressatomflag == 2) return "";
  return fmt::format(
      "`compute {0} {1} heat/flux` would be wrong without the whole virial of each atom; give it "
      "`compute {2} {1} centroid/stress/atom NULL virial`",
      words[0], words[1], words.back());
}

// `lone_energies` are by type, and in the script's unit like `boltzmann`.
std::string spoilt_insertions(const Words &words, const std::vector<double> &lone_energies, double boltzmann) {
  const bool is_gcmc = words[2] == "gcmc";
  if (is_gcmc ? std::stoi(words[4]) == 0 : words[2] != "widom") return "";  // with 0, it only moves atoms
  const auto has = [&](const char *word) { return std::count(words.begin() + 3, words.end(), word); };
  const std::string &type = words[5 + is_gcmc], command = fmt::format("`fix {} {} {}`", words[0], words[1], words[2]);
  double lone = 0;
  for (size_t n = 1; n < lone_energies.size(); n++)  // for a type label, the worst
    if (utils::is_integer(type) ? std::stoul(type) == n : std::abs(lone_energies[n]) > std::abs(lone))
      lone = lone_energies[n];
  const double thermal = boltzmann * std::stod(words[7 + is_gcmc]);
  const double exponent = (is_gcmc ? std::stod(words[9]) : has("mol") ? 0 : lone) / thermal;
  if (has("mol") ? has("intra_energy") : std::abs(lone) <= 0.01 * thermal) return "";
  const std::string hint = has("mol")
      ? "add `intra_energy E`, with the model's energy of one lone molecule"
      : fmt::format("add `origin atoms` to `pair_style mlip`, which moves a lone atom from {:.4f} to zero", lone);
  if (has("pressure")) return command + " with `pressure` assumes that the gas has no energy of its own; " + hint;
  if (std::abs(exponent) <= 700) return "";  // e to a higher power is infinite in double precision
  return fmt::format(
      "{} needs exp({:.0f}), which is out of the range of LAMMPS's numbers; {}, and count the chemical "
      "potential from there",
      command, exponent, hint);
}
