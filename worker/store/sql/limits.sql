-- name: limit_publish
insert into worker.limits (name, rate, per, concurrency) values (%(name)s, %(rate)s, %(per)s, %(concurrency)s)
on conflict (name) do update set rate = excluded.rate, per = excluded.per, concurrency = excluded.concurrency;

-- name: limit_window
-- A little longer than stated, since a call leaves a varying moment after its start is committed.
make_interval(secs => l.per + least(l.per * 0.05, 0.1))

-- name: limit_room
-- For the limit and key in "line": how many may start now, and in how many seconds the rate allows another.
select greatest(least(l.rate - recent.count, l.concurrency - held.count, 1000000), 0)::integer as room,
    case when recent.count >= l.rate
        then extract(epoch from recent.oldest + {limit_window} - statement_timestamp())::float8
    end as wait,
    held.count > 0 as busy
from worker.limits_in_force l
cross join lateral (
    -- Permits are numbered, so the first and the last in the window say how many it holds.
    select coalesce(max(last.number - first.number + 1), 0) as count, min(first.taken_at) as oldest
    from (
        select p.number, p.taken_at from worker.permits p
        where p.limit_name = line.limit_name and p.limit_key = line.limit_key and l.rate is not null
            and p.taken_at > statement_timestamp() - {limit_window}
        order by p.taken_at limit 1
    ) first, (
        select p.number from worker.permits p where p.limit_name = line.limit_name and p.limit_key = line.limit_key
        order by p.taken_at desc limit 1
    ) last
) recent
cross join lateral (
    select count(*) from worker.permits p
    where p.limit_name = line.limit_name and p.limit_key = line.limit_key and p.held
) held
where l.name = line.limit_name

-- name: limit_line_after
-- The head of the first line after the one in "line".
select j.workflow, j.version, j.lane, j.limit_name, j.limit_key, j.priority, j.id from worker.jobs j
where j.limit_name is not null and (j.workflow, j.version, j.lane, j.limit_name, j.limit_key)
    > (line.workflow, line.version, line.lane, line.limit_name, line.limit_key)
order by j.workflow, j.version, j.lane, j.limit_name, j.limit_key, j.priority desc, j.id limit 1

-- name: limit_line_jobs
from worker.jobs j
where j.workflow = line.workflow and j.version = line.version and j.lane = line.lane
    and j.limit_name = line.limit_name and j.limit_key = line.limit_key and j.id {is_not_refused}
order by j.priority desc, j.id

-- name: limit_lines
-- A page of lines, and those that are named. It hops from one line's head to the next, so its cost depends neither on
-- how long the lines are nor on how many there are.
with recursive page as (
    select head.* from jsonb_to_record(%(after)s::jsonb) as line (
        workflow text, version integer, lane text, limit_name text, limit_key text)
    cross join lateral ({limit_line_after}) head
    union all
    select head.* from page line cross join lateral ({limit_line_after}) head
), line as (
    (select *, row_number() over () as place from page limit %(count)s::integer)
    union all
    select line.*, head.*, null from jsonb_to_recordset(%(named)s::jsonb) as line (
        workflow text, version integer, lane text, limit_name text, limit_key text)
    cross join lateral (select j.priority, j.id {limit_line_jobs} limit 1) head
)
select line.workflow, line.version, line.lane, line.limit_name, line.limit_key, line.place, r.room, r.wait, r.busy,
    exists (select from worker.paused_steps p where worker.pause_covers(p.workflow, p.step_id, line.workflow, line.lane))
from line left join lateral ({limit_room}) r on true
order by line.priority desc, line.id;

-- name: limits_lock
-- Gives the keys that it could lock. It waits for none, so a key that another worker is busy with holds up no other.
select limit_name, limit_key from unnest(%(names)s::text[], %(keys)s::text[]) as line (limit_name, limit_key)
where pg_try_advisory_xact_lock('worker.permits'::regclass::integer, hashtext(row(limit_name, limit_key)::text));

-- name: limits_room
select line.limit_name, line.limit_key, r.room, r.wait
from unnest(%(names)s::text[], %(keys)s::text[]) as line (limit_name, limit_key)
cross join lateral ({limit_room}) r;

-- name: limit_line_heads
-- The first "count" jobs of each line, as far as they fit the bytes.
select {job_row} from (
    select head.id, sum(head.size) over (rows unbounded preceding) - head.size as bytes_before
    from jsonb_to_recordset(%(lines)s::jsonb) as line (
        workflow text, version integer, lane text, limit_name text, limit_key text, count integer)
    cross join lateral (
        select j.id, {state_size} as size {limit_line_jobs} limit line.count for no key update skip locked) head
) head
cross join lateral (select * from worker.jobs j where j.id = head.id and j.limit_name is not null offset 0) j
where head.bytes_before < %(bytes)s::bigint and ({lease_holds});

-- name: permits_take
insert into worker.permits (id, limit_name, limit_key, job_id, token, worker, taken_at)
select p.*, clock_timestamp()
from jsonb_to_recordset(%(permits)s::jsonb) as p (
    id uuid, limit_name text, limit_key text, job_id bigint, token bigint, worker text);

-- name: permits_return
update worker.permits set held = false where id = any(%(ids)s::uuid[]) and held;

-- name: permits_release
-- A permit is free once its attempt is over and its code has stopped: this worker says which of its own still run, and
-- a lost worker's are all taken to have stopped. Stating what is held, not what ended, makes a lost reply harmless.
update worker.permits set held = false
where id in (
    select j.id from worker.permits j
    where j.held
        and not exists (select from worker.jobs r where r.id = j.job_id and r.token = j.token and r.status = 'running')
        and case when j.worker = %(name)s::text
            then (j.job_id, j.token) not in (select * from unnest(%(ids)s::bigint[], %(tokens)s::bigint[]))
            else not {worker_is_alive} end
    for no key update skip locked)
returning limit_name, limit_key;

-- name: permits_expire
delete from worker.permits where id in (
    select p.id from worker.permits p join worker.limits_in_force l on l.name = p.limit_name
    where not p.held and p.taken_at < now() - make_interval(secs => case when l.rate is null then 0 else l.per + 1 end)
    limit 50000
    for update of p skip locked);
