package io.coldlog.bench;

/** What a contestant stands for, which decides the parts that it runs and the targets that refer to it. */
enum Role {
    COLDLOG,
    /** The last release of coldlog. */
    RELEASED,
    /** Another plugin, with the settings that its makers recommend. */
    PEER,
    TUNED_PEER,
    NO_COST,
    LOCAL_DISK;

    boolean usesStore() {
        return this != NO_COST && this != LOCAL_DISK;
    }
}
