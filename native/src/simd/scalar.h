/* One lane, and no fast paths. */
#define LANES 1
#define TILE_ROWS 2
#define TILE_VECTORS 4
#define CODE_FLIP 0u
