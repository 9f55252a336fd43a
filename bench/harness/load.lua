-- Arguments: a file with the raw request, in which KEY marks the key; a seed; and, to replay, a file of keys.
local head, tail, keys
local format, random = string.format, math.random

-- Globals, because done() runs in another Lua state and can read nothing else.
sent, created, refusal = 0, 0, ""

local thread
function setup(only_thread) thread = only_thread end

function init(args)
  local raw = assert(io.open(args[1], "rb")):read("*a")
  local from, to = raw:find("KEY", 1, true)
  head, tail = raw:sub(1, from - 1), raw:sub(to + 1)
  math.randomseed(tonumber(args[2]))
  if args[3] then
    keys = {}
    for key in io.lines(args[3]) do keys[#keys + 1] = key end
  end
end

local function uuid()
  return format("%08x-%04x-4%03x-%04x-%06x%06x", random(0, 0xffffffff), random(0, 0xffff), random(0, 0xfff),
    random(0x8000, 0xbfff), random(0, 0xffffff), random(0, 0xffffff))
end

function request()
  sent = sent + 1
  return head .. (keys and keys[sent % #keys + 1] or uuid()) .. tail
end

function response(status, _, body)
  if status == 201 then created = created + 1 else refusal = status .. " " .. body:sub(1, 400) end
end

function done(summary, latency)
  local errors = summary.errors
  io.write(format('\n{"sent":%d,"answered":%d,"created":%d,"socketErrors":%d,"micros":%d,"p50":%d,"p99":%d}\n%s',
    thread:get("sent"), summary.requests, thread:get("created"), errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration, latency:percentile(50), latency:percentile(99), thread:get("refusal")))
end
