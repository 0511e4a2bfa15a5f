#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/log/check.h"

namespace tandem {

// Slots of fixed state. Those that no sequence needs keep saved boundaries, and the least recently
// used of these is taken back when no slot is free.
class SlotPool {
 public:
  // A slot that holds a saved boundary, until it is destroyed or taken back.
  class Saved {
   public:
    explicit Saved(SlotPool& pool)
        : pool_(pool), slot_(pool.Take()), place_(pool.saved_.insert(pool.saved_.end(), this)) {}
    Saved(const Saved&) = delete;
    Saved& operator=(const Saved&) = delete;
    ~Saved() { GiveBack(); }

    bool held() const { return slot_ >= 0; }
    int32_t slot() const { return slot_; }
    // These make it the last, and the first, to be taken back.
    void Touch() { MoveBefore(pool_.saved_.end()); }
    void Demote() { MoveBefore(pool_.saved_.begin()); }

    void GiveBack() {
      if (!held()) return;
      pool_.saved_.erase(place_);
      pool_.Release(std::exchange(slot_, -1));
    }

   private:
    void MoveBefore(std::list<Saved*>::iterator next) {
      if (held()) pool_.saved_.splice(next, pool_.saved_, place_);
    }

    SlotPool& pool_;
    int32_t slot_;
    std::list<Saved*>::iterator place_;
  };

  explicit SlotPool(int slots) : free_(slots) { std::iota(free_.rbegin(), free_.rend(), 0); }

  // Some slot must be free or saved.
  int32_t Take() {
    if (free_.empty()) {
      CHECK(!saved_.empty());
      saved_.front()->GiveBack();
    }
    const int32_t slot = free_.back();
    free_.pop_back();
    return slot;
  }

  void Release(int32_t slot) { free_.push_back(slot); }

 private:
  std::vector<int32_t> free_;
  std::list<Saved*> saved_;  // Least recently used first.
};

}  // namespace tandem
