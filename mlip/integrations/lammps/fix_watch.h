// `fix ID GROUP mlip/watch [limit U] [file FILE] [stop yes] [every N]`. It is a part of pair_mlip.cpp, which includes
// it.
//
// The pair style works out each atom's uncertainty while there is such a fix. This keeps them for dumps and variables,
// appends the frames that pass the limit to a file, and ends the run.

class FixWatch : public Fix {
 public:
  FixWatch(LAMMPS *lmp, int count, char **words) : Fix(lmp, count, words) {
    read_settings(count, words);
    peratom_flag = peratom_freq = scalar_flag = global_freq = dynamic_group_allow = maxexchange = 1;
    size_peratom_cols = extscalar = 0;
    if (!file.empty()) write({});  // a file that cannot be written is refused now, and not after hours
    grow_arrays(atom->nmax);
    atom->add_callback(Atom::GROW);
  }

  ~FixWatch() override { atom->delete_callback(id, Atom::GROW); }

  int setmask() override { return FixConst::END_OF_STEP | FixConst::MIN_POST_FORCE | FixConst::POST_RUN; }

  void init() override {
    if (pair_styles.empty()) error->all(FLERR, "fix mlip/watch needs `pair_style mlip`");
  }

  void setup(int) override { end_of_step(); }
  void min_setup(int) override { fetch(); }
  void min_post_force(int) override { fetch(); }

  void end_of_step() override {
    fetch();
    if (update->ntimestep % every) return;
    const double worst = compute_scalar();
    if (worst <= limit) return;
    // A run begins with the frame on which the one before it ended.
    if (!file.empty() && update->ntimestep != saved_step) write(gathered());
    saved_step = update->ntimestep;
    if (!stops) return;
    if (comm->me == 0)
      utils::logmesg(lmp, "fix {} ends the run at step {}: an atom's force uncertainty is {:.3g} eV/A, above {}\n", id,
                     update->ntimestep, worst, limit);
    timer->force_timeout();
    has_stopped = true;
  }

  void post_run() override {
    if (has_stopped) timer->reset_timeout();  // or LAMMPS would skip all later runs
    has_stopped = false;
  }

  double compute_scalar() override {
    double mine = 0, worst;
    for (int i = 0; i < atom->nlocal; i++)
      if (atom->mask[i] & groupbit) mine = std::max(mine, values[i]);
    MPI_Allreduce(&mine, &worst, 1, MPI_DOUBLE, MPI_MAX, world);
    return worst;
  }

  // The values follow their atoms, for a dump between two runs.
  void grow_arrays(int most) override {
    values.resize(most);
    vector_atom = values.data();
  }
  void copy_arrays(int from, int to, int) override { values[to] = values[from]; }
  int pack_exchange(int i, double *buffer) override { return *buffer = values[i], 1; }
  int unpack_exchange(int i, double *buffer) override { return values[i] = *buffer, 1; }

 private:
  static constexpr int COLUMNS = 6;  // of a saved atom: ID, type, position and uncertainty
  double limit = 0;
  int every = 1;
  bool stops = false, has_stopped = false;
  bigint saved_step = -1;
  std::string file;
  std::vector<double> values;

  void read_settings(int count, char **words) {
    const std::string usage = "this must be `fix ID GROUP mlip/watch [limit U] [file FILE] [stop yes] [every N]`";
    if (count % 2 == 0) error->all(FLERR, usage);
    for (int n = 3; n < count; n += 2) {
      const std::string key = words[n], value = words[n + 1];
      if (key == "limit")
        limit = utils::numeric(FLERR, value, false, lmp);
      else if (key == "file")
        file = with_home(value);
      else if (key == "stop")
        stops = utils::logical(FLERR, value, false, lmp);
      else if (key == "every")
        every = utils::inumeric(FLERR, value, false, lmp);
      else
        error->all(FLERR, usage);
    }
    if (every < 1 || limit < 0 || (stops && limit == 0))
      error->all(FLERR,
                 "fix mlip/watch needs `every` of at least 1, `limit` of at least 0, and a limit in order to stop");
  }

  void fetch()  // under `pair_style hybrid` there may be several models, whose forces add up
  {
    std::fill_n(values.begin(), atom->nlocal, 0.0);
    for (const PairMLIP *pair : pair_styles)
      for (size_t i = 0; i < std::min(size_t(atom->nlocal), pair->uncertainties.size()); i++)
        values[i] += pair->uncertainties[i];
  }

  std::vector<double> gathered()  // all atoms, on rank 0
  {
    if (atom->natoms * COLUMNS > MAXSMALLINT) error->all(FLERR, "fix mlip/watch cannot save so many atoms; use a dump");
    std::vector<double> mine, all(comm->me ? 0 : atom->natoms * COLUMNS);
    for (int i = 0; i < atom->nlocal; i++) {
      const double *x = atom->x[i], *low = domain->boxlo;
      mine.insert(
          mine.end(),
          {double(atom->tag[i]), double(atom->type[i]), x[0] - low[0], x[1] - low[1], x[2] - low[2], values[i]});
    }
    const int size = mine.size();
    std::vector<int> sizes(comm->nprocs), starts(comm->nprocs + 1);
    MPI_Gather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, 0, world);
    std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
    all.resize(starts.back());  // some may have been lost
    MPI_Gatherv(mine.data(), size, MPI_DOUBLE, all.data(), sizes.data(), starts.data(), MPI_DOUBLE, 0, world);
    return all;
  }

  // The file is closed at once, so that a run that is killed keeps what it found.
  void write(const std::vector<double> &rows) {
    std::ofstream stream;
    if (comm->me == 0) stream.open(file, std::ios::app), stream << (rows.empty() ? "" : as_xyz(rows)) << std::flush;
    agree(lmp,
          stream ? ""
                 : "cannot write the watch's frames to " + file + " (" + utils::getsyserror() + "); name another file");
  }

  std::string as_xyz(const std::vector<double> &rows) const {
    std::multimap<double, const double *> by_id;
    for (size_t n = 0; n < rows.size(); n += COLUMNS) by_id.emplace(rows[n], &rows[n]);
    Words symbols(atom->ntypes + 1, "X");  // for an atom that no model knows
    for (const PairMLIP *pair : pair_styles)
      for (size_t type = 1; type < pair->symbols.size(); type++)
        if (pair->symbols[type] != "NULL") symbols[type] = pair->symbols[type];
    const double *h = domain->h;
    const auto repeats = [&](int axis) { return "FT"[domain->periodicity[axis]]; };
    std::string text =
        fmt::format("{}\nLattice=\"{} 0 0 {} {} 0 {} {} {}\" ", by_id.size(), h[0], h[5], h[1], h[4], h[3], h[2]);
    text += fmt::format("Properties=species:S:1:pos:R:3:MLIP_forces_uncertainty:R:1 {} MLIP_step={} pbc=\"{} {} {}\"\n",
                        (*pair_styles.begin())->conditions, update->ntimestep, repeats(0), repeats(1), repeats(2));
    for (const auto &[id, row] : by_id)
      text += fmt::format("{} {:.8f} {:.8f} {:.8f} {:.8f}\n", symbols[int(row[1])], row[2], row[3], row[4], row[5]);
    return text;
  }
};
