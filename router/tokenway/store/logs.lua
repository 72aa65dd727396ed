-- The store's calls, each of which runs in Valkey as one step.
--
-- KEYS[1] is a hash. It holds `size`, `last_id`, and for each log
--   k:KEY            its id, until it ends
--   l:ID             {key, parent, shared, length, forks}; `forks` counts them by what they share
--   r:ID:POSITION    a record
-- KEYS[2] orders the ids of the logs that have not ended by their expiry, in milliseconds.
-- That of a pinned log is negated, so the logs that may be ended lie from -now upwards.

local data, expiries = KEYS[1], KEYS[2]
local overhead = tonumber(ARGV[2])
local clock = redis.call("TIME")
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function load(id)
    return cmsgpack.unpack(redis.call("HGET", data, "l:" .. id))
end

local function save(id, log)
    redis.call("HSET", data, "l:" .. id, cmsgpack.pack(log))
end

local function record(id, position)
    return "r:" .. id .. ":" .. position
end

local function count_fork(log, shared, change)
    local count = (log.forks[tostring(shared)] or 0) + change
    log.forks[tostring(shared)] = count > 0 and count or nil
end

local function find(key)
    local id = redis.call("HGET", data, "k:" .. key)
    if id and math.abs(redis.call("ZSCORE", expiries, id)) > now then
        return id, load(id)
    end
end

-- Erases what no fork shares, here and in each log that was kept only for this one.
local function finish(id)
    local log = load(id)
    redis.call("HDEL", data, "k:" .. log.key)
    redis.call("ZREM", expiries, id)
    log.key = nil
    while not log.key do
        local kept = log.shared
        for shared in pairs(log.forks) do
            kept = math.max(kept, tonumber(shared))
        end
        for position = kept, log.length - 1 do
            local bytes = redis.call("HSTRLEN", data, record(id, position))
            redis.call("HINCRBY", data, "size", -bytes - overhead)
            redis.call("HDEL", data, record(id, position))
        end
        log.length = kept
        if next(log.forks) then
            break
        end
        redis.call("HDEL", data, "l:" .. id)
        if not log.parent then
            return
        end
        local shared = log.shared
        id, log = log.parent, load(log.parent)
        count_fork(log, shared, -1)
    end
    save(id, log)
end

local function begin(key, fork_key, shared)
    local expired = redis.call("HGET", data, "k:" .. key)
    if expired then
        finish(expired)
    end
    local log = { key = key, shared = 0, length = 0, forks = {} }
    if shared then
        local parent_id, parent = find(fork_key)
        if not parent or parent.length < shared then
            return
        end
        count_fork(parent, shared, 1)
        save(parent_id, parent)
        log.parent, log.shared, log.length = parent_id, shared, shared
    end
    -- Equal expiries are ordered as text.
    local id = string.format("%012d", redis.call("HINCRBY", data, "last_id", 1))
    redis.call("HSET", data, "k:" .. key, id)
    return id, log
end

-- Ends other logs until these bytes fit. Gives whether they do.
local function make_room(own, bytes, max_bytes)
    while tonumber(redis.call("HGET", data, "size") or 0) + bytes > max_bytes do
        local first = redis.call("ZRANGEBYSCORE", expiries, -now, "+inf", "LIMIT", 0, 2)
        local other = first[first[1] == own and 2 or 1]
        if not other then
            return false
        end
        finish(other)
    end
    return true
end

local function expiry_at(rank)
    return math.abs(redis.call("ZRANGE", expiries, rank, rank, "WITHSCORES")[2])
end

local calls = {}

-- Gives the new length, 0 where the fork is gone, or -1 where the records do not fit.
function calls.append(key, milliseconds, max_bytes, pinned, fork_key, shared)
    local id, log = find(key)
    local is_new, bytes = not id, 0
    if is_new then
        id, log = begin(key, fork_key, tonumber(shared))
        if not id then
            return 0
        end
        save(id, log)
    end
    for index = 9, #ARGV do
        bytes = bytes + #ARGV[index] + overhead
    end
    if not make_room(id, bytes, tonumber(max_bytes)) then
        if is_new then
            finish(id)
        end
        return -1
    end
    log = load(id) -- One of its forks may have ended meanwhile.
    for index = 9, #ARGV do
        redis.call("HSET", data, record(id, log.length), ARGV[index])
        log.length = log.length + 1
    end
    redis.call("HINCRBY", data, "size", bytes)
    save(id, log)
    redis.call("ZADD", expiries, (pinned == "1" and -1 or 1) * (now + milliseconds), id)
    -- So that all is erased in the end, even with no router left to do it.
    local last = math.max(expiry_at(0), expiry_at(-1))
    redis.call("PEXPIREAT", data, last)
    redis.call("PEXPIREAT", expiries, last)
    return log.length
end

function calls.read(key, from)
    local id, log = find(key)
    if not id then
        return false
    end
    local start, stop, records = tonumber(from), log.length, {}
    if start < 0 then
        start = math.max(0, stop + start)
    end
    while true do
        for position = stop - 1, math.max(start, log.shared), -1 do
            records[position - start + 1] = redis.call("HGET", data, record(id, position))
        end
        if log.shared <= start then
            return records
        end
        stop = math.min(stop, log.shared)
        id, log = log.parent, load(log.parent)
    end
end

function calls.delete(key)
    local id = find(key)
    if id then
        finish(id)
    end
    return id and 1 or 0
end

-- Gives the number of logs that it ended.
function calls.sweep(batch)
    local expired = redis.call("ZRANGEBYSCORE", expiries, -now, now, "LIMIT", 0, batch)
    for _, id in ipairs(expired) do
        finish(id)
    end
    return #expired
end

-- A server that is short of memory may have evicted one key, and the other is useless alone.
if redis.call("EXISTS", data, expiries) == 1 then
    redis.call("UNLINK", data, expiries)
end
return calls[ARGV[1]](unpack(ARGV, 3, 8))
