-- A DeepMind Lab level for the exploration task: a built-in map, with no goal and no time limit.
-- Python sets the start pose, reads the player's pose and computes the reward (see engine.py).

local game = require 'dmlab.system.game'
local pickups = require 'common.pickups'

local CELL_SIZE = 100  -- game units
local EYE_HEIGHT = 51.125  -- game units

local api = {}
local mapName
local frameSize  -- pixels
local poses = {}  -- Set by writeProperty, with the keys `start` and `camera`.

function api:init(settings)
  mapName = settings.map
  frameSize = tonumber(settings.frameSize)
end

function api:commandLine(line)
  return line .. ' +set net_enabled 0'  -- Otherwise the engine listens for UDP on every interface.
end

function api:nextMap()
  local name = mapName
  mapName = ''  -- An empty name restarts the loaded map, which is much faster than loading it.
  return name
end

function api:hasEpisodeFinished()
  return false
end

function api:createPickup(class)
  return pickups.defaults[class]
end

function api:updateSpawnVars(entity)
  if entity.classname ~= 'goal' and entity.classname ~= 'info_player_start' then
    return entity
  end
end

function api:extraEntities()
  local start = poses.start
  return {{
      classname = 'info_player_start',
      origin = start.x .. ' ' .. start.y .. ' 30',
      angle = tostring(start.yaw),
      randomAngleRange = '0',
  }}
end

function api:writeProperty(name, text)
  local x, y, yaw = text:match('(%S+) (%S+) (%S+)')
  poses[name] = {x = tonumber(x), y = tonumber(y), yaw = tonumber(yaw)}
  return 0  -- success
end

-- `pose` returns the player's x, y and yaw.
-- `wall X Y DX DY` returns 'true' if a wall separates cell (X, Y) from cell (X + DX, Y + DY).
function api:readProperty(name)
  if name == 'pose' then
    local player = game:playerInfo()
    return player.pos[1] .. ' ' .. player.pos[2] .. ' ' .. player.angles[2]
  end
  local x, y, dx, dy = name:match('wall (%S+) (%S+) (%S+) (%S+)')
  local origin = {(x + 0.5) * CELL_SIZE, (y + 0.5) * CELL_SIZE, EYE_HEIGHT}
  local target = {origin[1] + dx * CELL_SIZE, origin[2] + dy * CELL_SIZE, EYE_HEIGHT}
  return tostring(game:raycast(origin, target) < 1)
end

function api:customObservationSpec()
  return {{name = 'VIEW', type = 'Bytes', shape = {frameSize, frameSize, 3}}}
end

function api:customObservation()
  local camera = poses.camera
  return game:renderCustomView{
      width = frameSize,
      height = frameSize,
      pos = {camera.x, camera.y, EYE_HEIGHT},
      look = {0, camera.yaw, 0},
      renderPlayer = false,
  }
end

return api
