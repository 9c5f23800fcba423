-- A redo's or a follower's position is the comment of this view.
do $$
begin
  if to_regnamespace('walback') is null then
    create schema walback;
  end if;
  if to_regclass('walback.progress') is null then
    create view walback.progress as
    select p ->> 'database' as source, (p -> 'position' ->> 'lsn')::pg_lsn as lsn, (p ->> 'time')::timestamptz as commit_time
    from (select obj_description(to_regclass('walback.progress'), 'pg_class')::json) comment(p);
  end if;
end $$;
