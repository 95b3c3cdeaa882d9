// One row, start to end:
//   1. find the base's maximum and its head; a decided row skips the next two steps
//   2. take the streams' moments
//   3. weigh the candidates
//   4. score the head
//   5. normalise the result, or choose a token
// A team shares out the chunks of steps 1, 2, 4 and 5. Each member draws the conclusions between them for itself.
#pragma once

#include "output.h"
#include "stack.h"
#include "team.h"
#include "weights.h"

namespace valid {
namespace {

class Row {
 public:
  static int64_t scratch_bytes(const Job& job) {
    return Stack::chunks(job) * ((job.layers + 1) * sizeof(Moments) + 2 * sizeof(Scored) + sizeof(float));
  }

  Row(const Job& job, int64_t index, Team team, void* scratch)
      : job_(job),
        stack_{job, index},
        index_(index),
        chunks_(Stack::chunks(job)),
        team_(team),
        mine_(team.share(chunks_)),
        moments_(static_cast<Moments*>(scratch)),
        scored_(reinterpret_cast<Scored*>(moments_ + (job.layers + 1) * chunks_)),
        tops_(reinterpret_cast<float*>(scored_ + 2 * chunks_)) {}

  void run() {
    const int head_size = find_head();
    if (job_.contested) {
      if (team_.member == 0) job_.contested[index_] = head_size > 1;
      return;
    }
    bool defined = read_draw() && head_size > 0;
    if (head_size > 1 || job_.entropy) {
      take_moments();
      const bool candidates_defined = weigh();
      if (head_size > 1) defined &= candidates_defined;
    }
    if (!defined) return give_no_answer();
    // A lone token, alpha 0 and a contrast that leaves nothing all give the base's own head.
    if (head_size == 1 || rule_.alpha == 0 || !score()) {
      rule_.alpha = 0;
      rule_.count = 0;
      rule_.logit_space = true;
      scored_ += chunks_;
      score();
    }
    job_.result ? normalise() : choose();
  }

 private:
  struct Scored {
    Total total;
    Odds odds;       // for a token
    int begin, end;  // for the result: the stretch of the chunk that holds the scores
  };

  Output output(int64_t begin, int64_t end) const {
    return {job_.result + index_ * job_.vocab + begin, smaller(end, job_.vocab) - begin};
  }
  Output output(int64_t c) const { return output(c * kChunk, (c + 1) * kChunk); }

  const float* given_weights() const {
    return job_.weights.data ? job_.weights.data + index_ * job_.weights.step : nullptr;
  }

  // Returns 0 for a row with no answer, 1 for a decided one, and more for a contested one.
  int find_head() {
    for (int64_t c = mine_.begin; c < mine_.end; ++c)
      tops_[c] = stack_.with_base_chunk(c, [](const auto& chunk) { return checked_maximum(chunk); });
    team_.meet();

    rule_.logit_space = job_.logit_space;
    rule_.head = {0, 0, stack_.minimum(0)};
    const double alpha = rule_.alpha = stack_.setting(job_.alphas, job_.alpha), beta = stack_.setting(job_.betas, job_.beta);
    if (!(alpha > -1 && alpha <= kMaxAlpha && beta >= 0 && beta <= 1)) return 0;
    int64_t best = 0;
    for (int64_t c = 0; c < chunks_; ++c) {
      if (!(tops_[c] < kInf)) return 0;
      if (tops_[c] > tops_[best]) best = c;
    }
    const Head head = rule_.head = {tops_[best], float(log(beta)), stack_.minimum(0)};
    int size = 0;
    for (int64_t c = 0; c < chunks_ && size < 2; ++c) size += head.reaches(tops_[c]);
    if (size != 1) return size;
    return stack_.with_base_chunk(best, [&](const auto& chunk) {
      int count = 0;
      for (int i = 0; i < chunk.size && count < 2; i += kLanes) count += head.count(chunk.at(i));
      return count;
    });
  }

  // Returns false if the temperature or the number to draw with is out of range.
  bool read_draw() {
    const double temperature = stack_.setting(job_.temperatures, job_.temperature);
    if (job_.uniforms.data && temperature > 0) {
      sharpness_ = float(smaller(1 / temperature, 1e30));
      uniform_ = stack_.setting(job_.uniforms, 0);
    }
    return temperature >= 0 && temperature <= kMaxAlpha && uniform_ >= 0 && uniform_ < 1;
  }

  // Logit space needs the base's mass only to floor ln q at ln p, for a token under e^kUsualFloor.
  bool needs_base_mass() const { return !job_.logit_space || rule_.head.cut < kUsualFloor / 2; }

  // The result's fill goes along with the sums, whose arithmetic hides its stores.
  void take_moments() {
    int streams[kMaxLayers], count = 0;
    const float* given = given_weights();
    for (int i = 0; i < job_.layers; ++i)
      if (!given || given[i] != 0) streams[count++] = i + 1;

    for (int64_t c = mine_.begin; c < mine_.end && needs_base_mass(); ++c)
      moments_[c] = stack_.with_base_chunk(c, [&](const auto& chunk) { return moments(chunk, tops_[c], [](int) {}); });
    const Span span = team_.share(count * chunks_);
    with_type(job_.layer_dtype, [&](auto type) { candidate_moments<decltype(type)>(streams, span); });
    team_.meet();
  }

  // Each chunk's maximum is found, and its memory fetched, during the sums of the chunk before.
  template <class T>
  void candidate_moments(const int* streams, Span span) {
    if (span.begin >= span.end) return;
    const int* stream = streams + span.begin / chunks_;
    int64_t c = span.begin % chunks_;
    float top = Peak<T>().finish(Chunk<T>(stack_.logits(*stream), job_.vocab, c));
    // The member's own chunks of the result, cut into a slice for each item.
    const Output fill = job_.result ? output(mine_.begin * kChunk, mine_.end * kChunk) : Output{};
    const int64_t slice = (fill.size / (span.end - span.begin) / kLanes + 1) * kLanes;
    for (int64_t item = span.begin; item < span.end; ++item) {
      const int64_t from = smaller((item - span.begin) * slice, fill.size);
      Output{fill.data + from, smaller(slice, fill.size - from)}.fill(-kInf);
      const Chunk<T> chunk(stack_.logits(*stream), job_.vocab, c);
      Moments& found = moments_[*stream * chunks_ + c];
      if (item + 1 < span.end && ++c == chunks_) c = 0, ++stream;
      const Chunk<T> next(stack_.logits(*stream), job_.vocab, c);
      Peak<T> peak;
      found = moments(chunk, top, [&](int i) {
        prefetch_ahead(next.group(i));
        peak.see(next.group(i));
      });
      top = peak.finish(next, chunk.whole);
    }
    filled_ = true;
  }

  Softmax softmax(int stream) const { return merge(moments_ + stream * chunks_, chunks_, stack_.minimum(stream)); }

  // Fills in the rule's references. Returns false if a weight is out of range or a candidate has no softmax.
  bool weigh() {
    const int layers = int(job_.layers);
    const float* given = given_weights();
    Softmax candidates[kMaxLayers];
    double weight[kMaxLayers];
    for (int i = 0; i < layers; ++i) {
      candidates[i] = given && given[i] == 0 ? Softmax{} : softmax(i + 1);
      if (given) weight[i] = candidates[i].entropy >= 0 ? given[i] : kNan;
    }
    if (!given) weigh_by_entropy(job_, candidates, weight);
    if (needs_base_mass()) rule_.base = softmax(0);
    bool defined = true;
    for (int i = 0; i < layers; ++i) {
      defined &= weight[i] >= 0 && weight[i] <= kMaxAlpha;
      if (weight[i] > 0) rule_.references[rule_.count++] = {stack_.logits(i + 1), candidates[i], rule_.alpha * weight[i]};
      if (job_.entropy && team_.member == 0) {
        job_.entropy[index_ * layers + i] = candidates[i].entropy;
        job_.weight[index_ * layers + i] = float(weight[i]);
      }
    }
    return defined;
  }

  void give_no_answer() {
    if (job_.result) {
      for (int64_t c = mine_.begin; c < mine_.end; ++c) output(c).fill(kNan);
    } else if (team_.member == 0) {
      job_.token[index_] = -1;
      job_.log_prob[index_] = kNan;
    }
  }

  // Never inlined: a token's chunk is scored twice, and must get the same bits.
  __attribute__((noinline)) Total score_chunk(int64_t c, Active& active) const {
    if (!rule_.head.reaches(tops_[c])) return {0, 0};
    stack_.with_base_chunk(c, [&](const auto& chunk) { active.find(chunk, rule_.head); });
    return with_type(job_.layer_dtype, [&](auto type) {
      using T = decltype(type);
      return (rule_.logit_space ? logit_scores<T> : prob_scores<T>)(rule_, active, job_.vocab, c);
    });
  }

  // Returns false if every score is 0.
  bool score() {
    for (int64_t c = mine_.begin; c < mine_.end; ++c) {
      Active active;
      Scored& scored = scored_[c] = {score_chunk(c, active), {}, 0, 0};
      if (job_.result) {
        if (!filled_ && active.count * kLanes < kChunk) output(c).fill(-kInf);
        output(c).put(active);
      }
      if (!active.count) continue;
      scored.begin = active.start[0], scored.end = active.start[active.count - 1] + kLanes;
      if (job_.token) scored.odds = odds(active, sharpness_);
    }
    team_.meet();

    double offset = -double(kInf), mass = 0;
    for (int64_t c = 0; c < chunks_; ++c)
      if (has_scores(c)) offset = larger(offset, scored_[c].total.offset);
    for (int64_t c = 0; c < chunks_; ++c)
      if (has_scores(c)) mass += scored_[c].total.mass * exp(scored_[c].total.offset - offset);
    offset_ = offset, log_mass_ = log(mass);
    return mass > 0;
  }

  bool has_scores(int64_t c) const { return scored_[c].total.mass > 0; }

  // What turns a chunk's scores into results.
  float shift(int64_t c) const { return float(scored_[c].total.offset - offset_ - log_mass_); }

  void normalise() {
    for (int64_t c = mine_.begin; c < mine_.end; ++c)
      if (has_scores(c)) output(c).add(shift(c), scored_[c].begin, scored_[c].end);
  }

  // Chooses a chunk from the totals, and scores that one again to choose within it.
  void choose() {
    if (team_.member) return;
    const auto best_in = [&](int64_t c) { return has_scores(c) ? scored_[c].odds.top + shift(c) : -kInf; };
    int64_t c = 0;
    for (int64_t other = 1; other < chunks_; ++other)
      if (best_in(other) > best_in(c)) c = other;
    double share = 0;
    if (sharpness_) {
      const double best = best_in(c);
      const auto chance_of = [&](int64_t i) {
        return has_scores(i) ? scored_[i].odds.mass * exp((best_in(i) - best) * sharpness_) : 0;
      };
      double total = 0;
      for (int64_t i = 0; i < chunks_; ++i) total += chance_of(i);
      const Draw draw(uniform_ * total, chunks_, chance_of);
      c = draw.item, share = draw.left / draw.chance;
    }
    Active active;
    score_chunk(c, active);
    const Odds odds = scored_[c].odds;
    const Pick pick = sharpness_ ? drawn(active, odds, sharpness_, share) : likeliest(active, odds, shift(c));
    job_.token[index_] = c * kChunk + pick.token;
    job_.log_prob[index_] = pick.score + shift(c);
  }

  const Job& job_;
  const Stack stack_;
  const int64_t index_, chunks_;
  Team team_;
  const Span mine_;
  Moments* const moments_;  // [1 + layers, chunks]
  Scored* scored_;          // [chunks], twice: a second try must not overwrite what a member is still reading
  float* const tops_;       // [chunks], of the base
  Rule rule_;
  bool filled_ = false;  // whether the member's chunks of the result hold -inf
  float sharpness_ = 0;  // 1 / temperature, or 0 for the likeliest token
  double uniform_ = 0, offset_ = 0, log_mass_ = 0;
};

}  // namespace
}  // namespace valid
